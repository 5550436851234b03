// Lanes, and reductions across them. A prefix names the threads that must call a function together:
// warp_ all 32 lanes, block_ the whole block.
#pragma once
#include <cmath>

#include "cuda/ptx.cuh"

namespace lipkern::cuda {

constexpr unsigned kAllLanes = 0xffffffffu;

template <class Integer>
__host__ __device__ constexpr Integer ceil_div(Integer a, int64_t b) {
  return (a + Integer(b) - 1) / Integer(b);
}

__device__ inline int lane_index() { return threadIdx.x % 32; }
__device__ inline int warp_index() { return threadIdx.x / 32; }
__device__ inline int warp_count() { return blockDim.x / 32; }

// Combines each run of `Lanes` adjacent lanes. If `combine` commutes, they all receive the same bits.
template <int Lanes, class Value, class Combine>
__device__ __forceinline__ Value warp_reduce(Value value, Combine combine) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

template <int Lanes = 32, class Real>
__device__ __forceinline__ Real warp_sum(Real value) {
  return warp_reduce<Lanes>(value, [](Real a, Real b) { return a + b; });
}

// Unlike fmax, this keeps a NaN.
template <class Real>
__device__ __forceinline__ Real larger(Real a, Real b) {
  return a > b || a != a ? a : b;
}

template <int Lanes = 32, class Real>
__device__ __forceinline__ Real warp_largest(Real value) {
  return warp_reduce<Lanes>(value, [](Real a, Real b) { return larger(a, b); });
}

}  // namespace lipkern::cuda
