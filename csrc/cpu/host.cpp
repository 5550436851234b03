#include "cpu/host.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <new>
#include <utility>
#include <vector>

#ifdef __linux__
#include <dlfcn.h>
#include <sys/mman.h>
#endif

namespace lipkern {

constexpr int64_t kLine = 64, kPage = 4096, kHugePage = 2 << 20;

// What GCC makes of `#pragma omp parallel`. LLVM's and Intel's runtimes have it too.
using Parallel = void (*)(void (*body)(void*), void* closure, unsigned threads, unsigned flags);

// Looks where the loader does for torch: among the global symbols, then in torch's own libraries.
// Linking a runtime could start a second pool, as clang's -fopenmp does.
static Parallel find_torch_pool() {
#ifdef __linux__
  for (void* scope : {RTLD_DEFAULT, dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)})
    if (void* found = dlsym(scope, "GOMP_parallel")) return reinterpret_cast<Parallel>(found);
#endif
  return nullptr;
}

static const Parallel kTorchPool = find_torch_pool();
const char* const kThreadPool = kTorchPool ? "OpenMP" : "std::thread";

void run_tasks(int workers, int64_t tasks, void (*body)(const void*, int64_t, int), const void* closure) {
  std::atomic<int64_t> next{0};
  std::atomic<int> started{0};
  auto work = [&] {
    const int worker = started++;
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;)
      body(closure, task, worker);
  };
  // A forked child has lost OpenMP's threads, so one worker must not touch the pool.
  if (workers <= 1 || tasks <= 1) return work();
  if (kTorchPool)
    return kTorchPool([](void* self) { (*static_cast<decltype(work)*>(self))(); }, &work, workers, 0);
  std::vector<std::future<void> > others;
  for (int worker = 1; worker < workers; ++worker) others.push_back(std::async(std::launch::async, work));
  work();
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  if (bytes < 2 * kHugePage) return;
  const uintptr_t first = (uintptr_t(data) + kPage - 1) / kPage * kPage;
  madvise(reinterpret_cast<void*>(first), (bytes - kPage) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

HostMemory::~HostMemory() {
  while (newest_) std::free(std::exchange(newest_, *static_cast<void**>(newest_)));
}

void* HostMemory::take(int64_t bytes) {
  void* block = nullptr;
  if (bytes < 0 || posix_memalign(&block, kLine, size_t(bytes) + kLine)) throw std::bad_alloc();
  prefer_huge_pages(block, bytes);
  *static_cast<void**>(block) = std::exchange(newest_, block);
  return static_cast<char*>(block) + kLine;
}

}  // namespace lipkern
