// The largest of each run's values and the first place that holds it. A NaN beats every number.
//
// Shapes: values [runs, count] to largest [runs] and where [runs].
// Work: a block takes up to 8192 adjacent values of one run, and further launches reduce the blocks'
// winners in the same way.
// Memory: one candidate a warp in shared memory, and one a block in the workspace.
#include "cuda/kernels.h"
#include "cuda/warp.cuh"

namespace lipkern::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kSpan = 8192;

struct Candidate {
  float value;
  int64_t place;
};

__device__ Candidate better(Candidate a, Candidate b) {
  const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
  if (a.value == b.value || (a_is_nan && b_is_nan)) return a.place < b.place ? a : b;
  return a_is_nan || a.value > b.value ? a : b;
}

// `places` says where each value came from, and is null in the first round.
__global__ void __launch_bounds__(kThreads) kernel_maximum(const MaximumJob job, const int64_t* places) {
  const int64_t spans = ceil_div(job.count, kSpan);
  const int64_t run_start = blockIdx.x / spans * job.count, first = blockIdx.x % spans * kSpan;
  Candidate best{-INFINITY, INT64_MAX};
#pragma unroll 4
  for (int64_t i = first + threadIdx.x; i < min(first + kSpan, job.count); i += kThreads)
    best = better(best, {job.values[run_start + i], places ? places[run_start + i] : i});
  for (int step = 1; step < 32; step *= 2)
    best = better(
        best, {__shfl_xor_sync(kAllLanes, best.value, step), __shfl_xor_sync(kAllLanes, best.place, step)});

  Candidate* winners = reinterpret_cast<Candidate*>(ptx::shared_memory());
  if (lane_index() == 0) winners[warp_index()] = best;
  __syncthreads();  // every warp's winner is written
  if (threadIdx.x != 0) return;
  for (int w = 1; w < kWarps; ++w) best = better(best, winners[w]);
  job.largest[blockIdx.x] = best.value;
  job.where[blockIdx.x] = best.place;
}

void reduce(const MaximumJob& job, const int64_t* places, const Context& context) {
  const int64_t spans = ceil_div(job.count, kSpan), blocks = job.runs * spans;
  MaximumJob round = job;
  if (spans > 1) {
    round.largest = allocate<float>(context, blocks);
    round.where = allocate<int64_t>(context, blocks);
  }
  ptx::launch(context, kernel_maximum, dim3(unsigned(blocks)), kThreads, kWarps * sizeof(Candidate), round,
              places);
  if (spans > 1) reduce({job.runs, spans, round.largest, job.largest, job.where}, round.where, context);
}

}  // namespace

void maximum(const MaximumJob& job, const Context& context) { reduce(job, nullptr, context); }

}  // namespace lipkern::cuda
