// Runs a grid. A warp's lanes hand over to one another until all 32 have stopped at an instruction,
// which the scheduler then carries out once for the whole warp.
#include <cstdlib>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "emulator.h"
#include "fiber.h"

namespace lipkern::cuda {
namespace emulator {
namespace {

constexpr uint4 kPoison{~0u, ~0u, ~0u, ~0u};  // NaN as float16, float32 and float64

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : otherwise;
}

struct Copy {
  uint4* to;
  const uint4* from;
  int group;
};

void thread_main();

struct Thread {
  Fiber fiber{thread_main};
  std::vector<Copy> copies;  // not yet landed, oldest first
  int open_group = 0;
};

std::mutex one_grid_at_a_time;
std::deque<Thread> pool;  // kept between launches, each idle thread waiting in thread_main
Thread* threads[1024];
Fiber scheduler;
const std::function<void()>* current_kernel;
bool reversed;

// Where each lane of the running warp has stopped. A lane that has finished has no instruction.
Instruction instructions[32];
void* operands[32];

void thread_main() {
  for (;;) {
    (*current_kernel)();
    execute(nullptr, nullptr);
  }
}

// Runs a warp to its next barrier or to its end, and returns whether it was a barrier.
bool run_warp(int warp) {
  for (;;) {
    threadIdx.x = 32 * warp + (reversed ? 31 : 0);
    scheduler.switch_to(threads[threadIdx.x]->fiber);
    const Instruction instruction = instructions[0];
    if (std::count(instructions, instructions + 32, instruction) != 32)
      throw std::runtime_error("some lanes never reached a barrier or a warp-wide instruction");
    if (!instruction || instruction == barrier) return instruction != nullptr;
    instruction(operands);
  }
}

void run_block() {
  std::vector<uint4> shared((shared_bytes + 15) / 16, kPoison);
  shared_memory = reinterpret_cast<char*>(shared.data());
  for (unsigned t = 0; t < blockDim.x; ++t) threads[t]->copies.clear();
  const int warps = blockDim.x / 32;
  for (int waiting = warps; waiting > 0;) {
    waiting = 0;
    for (int w = 0; w < warps; ++w) waiting += run_warp(reversed ? warps - 1 - w : w);
    if (waiting > 0 && waiting < warps) throw std::runtime_error("some warps never reached a barrier");
  }
}

void check_configuration(dim3 grid, int block, int shared) {
  const bool grid_fits =
      grid.x >= 1 && grid.x < 1u << 31 && grid.y >= 1 && grid.y <= 65535 && grid.z >= 1 && grid.z <= 65535;
  const bool block_fits = block >= 32 && block <= 1024 && block % 32 == 0;
  if (!grid_fits || !block_fits || shared < 0 || shared > ptx::describe_device(0).shared_bytes)
    throw std::runtime_error("emulator: a card would refuse this launch configuration");
}

}  // namespace

void barrier(void* const*) {}

void execute(Instruction instruction, void* lane_operands) {
  const unsigned lane = threadIdx.x % 32;
  instructions[lane] = instruction;
  operands[lane] = lane_operands;
  Fiber& self = threads[threadIdx.x]->fiber;
  if (lane == (reversed ? 0 : 31)) return self.switch_to(scheduler);
  threadIdx.x += reversed ? -1 : 1;
  self.switch_to(threads[threadIdx.x]->fiber);
}

void wait_for_copies(int pending) {
  Thread& self = *threads[threadIdx.x];
  auto copy = self.copies.begin();
  for (; copy != self.copies.end() && copy->group < self.open_group - pending; ++copy)
    *copy->to = *copy->from;
  self.copies.erase(self.copies.begin(), copy);
}

void run_grid(dim3 grid, int block, int shared, const std::function<void()>& kernel) {
  check_configuration(grid, block, shared);
  const std::lock_guard<std::mutex> lock(one_grid_at_a_time);
  while (int(pool.size()) < block) {
    Thread& thread = pool.emplace_back();
    threads[pool.size() - 1] = &thread;
  }
  for (int t = 0; t < block; ++t) threads[t]->open_group = 0;
  gridDim = grid;
  blockDim = block;
  shared_bytes = shared;
  current_kernel = &kernel;
  reversed = setting("LIPKERN_EMULATOR_REVERSE", 0);
  const uint64_t count = uint64_t(grid.x) * grid.y * grid.z;
  try {
    for (uint64_t i = 0; i < count; ++i) {
      const uint64_t index = reversed ? count - 1 - i : i;
      blockIdx = dim3(index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y);
      run_block();
    }
  } catch (const std::runtime_error& fault) {
    pool.clear();  // its threads are stuck inside the kernel
    throw std::runtime_error(std::string("emulator: ") + fault.what() + ", in block " +
                             std::to_string(blockIdx.x));
  }
}

}  // namespace emulator

void ptx::copy_async(uint4* to, const uint4* from) {
  emulator::Thread& self = *emulator::threads[threadIdx.x];
  *to = emulator::kPoison;
  self.copies.push_back({to, from, self.open_group});
}

void ptx::copy_commit() { ++emulator::threads[threadIdx.x]->open_group; }

// An H100's shared memory, but few multiprocessors, so that small tests go round the persistent loops.
ptx::Device ptx::describe_device(int) {
  return {9, emulator::setting("LIPKERN_EMULATOR_MULTIPROCESSORS", 2),
          emulator::setting("LIPKERN_EMULATOR_SHARED_BYTES", 227 * 1024)};
}

}  // namespace lipkern::cuda
