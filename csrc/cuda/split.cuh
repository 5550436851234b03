// Float32 accuracy from float16 tensor cores. Scale x by a power of two and write it as hi + lo, two
// float16 numbers that hold 22 bits between them. Then x y = hi hi' + (hi lo' + lo hi') to about 2^-22.
#pragma once
#include "cuda/warp.cuh"

namespace lipkern::cuda {

constexpr int kHi = 0, kLo = 1;
constexpr int kLeastExponent = -126;

// For exponents from -126 to 127.
__device__ inline float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// Powers of two with up() * down() = 1, so scaling never rounds.
struct Scale {
  int exponent;
  __device__ float up() const { return power_of_two(-exponent); }
  __device__ float down() const { return power_of_two(exponent); }
};

// Undoes two scales at once, given the sum of their exponents. The steps are even, since either scale or
// their product could leave the range where the result does not.
struct TwoSteps {
  float first, second;
};

__device__ inline TwoSteps two_steps(int exponent) {
  return {power_of_two(exponent / 2), power_of_two(exponent - exponent / 2)};
}

// Brings `bound` into [2^14, 2^15): hi cannot overflow, and lo underflows only 2^-39 below the bound.
__device__ inline Scale scale_for(float bound) {
  return {max((__float_as_int(bound) >> 23 & 0xff) - 141, kLeastExponent)};
}

__device__ inline void split_pair(float first, float second, float up, uint32_t& hi, uint32_t& lo) {
  hi = ptx::pack_halves(first * up, second * up);
  const float2 rounded = ptx::unpack_halves(hi);
  lo = ptx::pack_halves(fmaf(first, up, -rounded.x), fmaf(second, up, -rounded.y));
}

// Eight adjacent columns of one row: the 16 bytes that a lane hands to ldmatrix.
struct Octet {
  float value[8];

  // Reads `count` values from `data + first` and pads with zeros, which makes every shape legal.
  __device__ Octet(const float* data, int64_t first, int64_t count) {
#pragma unroll
    for (int i = 0; i < 8; ++i) value[i] = i < count ? data[first + i] : 0.f;
  }

  __device__ void split(float up, uint4& hi, uint4& lo) const {
    uint32_t h[4], l[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) split_pair(value[2 * i], value[2 * i + 1], up, h[i], l[i]);
    hi = {h[0], h[1], h[2], h[3]};
    lo = {l[0], l[1], l[2], l[3]};
  }
};

}  // namespace lipkern::cuda
