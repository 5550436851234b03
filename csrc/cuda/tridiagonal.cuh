// The largest eigenvalue of one symmetric matrix, by one block. Householder reflections make it
// tridiagonal, and Sturm's test then narrows a bracket. The cost does not depend on the spectrum.
//
// The matrix is n x n, row-major and full, with entries of order 1 or less, and is followed by n
// elements of scratch. A thread owns whole columns, so adjacent lanes touch adjacent words. Every warp
// repeats the short sums for itself, which saves barriers and gives all warps the same bits.
#pragma once
#include <algorithm>

#include "cuda/warp.cuh"

namespace lipkern::cuda {

constexpr int kMaxEigenThreads = 512, kEigenBlocksPerMultiprocessor = 32;

__host__ __device__ constexpr int64_t eigen_work_size(int64_t n) { return n * (n + 1); }
inline int eigen_threads(int64_t n) { return int(std::min<int64_t>(ceil_div(n, 32) * 32, kMaxEigenThreads)); }

template <class Real>
constexpr int kDigits = sizeof(Real) == 4 ? 24 : 53;

// The e for which bound / 2^e is in [1/2, 1), or 0 for a bound of 0.
template <class Real>
__device__ inline int binary_exponent(Real bound) {
  int exponent;
  frexp(bound, &exponent);
  return exponent;
}

// Leaves the diagonal in place, and the squares of the subdiagonal just below it.
template <class Real>
__device__ void block_tridiagonalise(Real* a, int64_t n) {
  const Real negligible = ldexp(Real(1), -3 * kDigits<Real>);
  Real* p = a + n * n;
  for (int64_t k = 1; k < n; ++k) {
    const Real* x = a + (k - 1) * n;  // the row to reflect, which stays as it is
    Real squares = 0;
    for (int64_t i = k + lane_index(); i < n; i += 32) squares += x[i] * x[i];
    squares = warp_sum(squares);
    if (threadIdx.x == 0) a[k * n + k - 1] = squares;
    if (k == n - 1 || squares < negligible) continue;

    // The reflection is I - beta v v^T, and it takes A to A - v w^T - w v^T.
    const Real length = sqrt(squares), head = x[k] + copysign(length, x[k]), beta = 1 / (length * fabs(head));
    const auto v = [&](int64_t i) { return i == k ? head : x[i]; };
    for (int64_t i = k + threadIdx.x; i < n; i += blockDim.x) {
      Real sum = 0;
#pragma unroll 4
      for (int64_t j = k; j < n; ++j) sum += a[j * n + i] * v(j);
      p[i] = beta * sum;
    }
    __syncthreads();  // p is complete
    Real overlap = 0;
    for (int64_t i = k + lane_index(); i < n; i += 32) overlap += p[i] * v(i);
    overlap = warp_sum(overlap) * beta / 2;
    const auto w = [&](int64_t i) { return p[i] - overlap * v(i); };
    for (int64_t i = k + threadIdx.x; i < n; i += blockDim.x) {
      const Real v_i = v(i), w_i = w(i);
#pragma unroll 4
      for (int64_t j = k; j < n; ++j) a[j * n + i] -= v(j) * w_i + w(j) * v_i;
    }
    __syncthreads();  // the next row is final, and nobody still reads p
  }
}

// The upper end of a bracket that shrinks 33-fold in each round, as each lane tests one point of it.
template <class Real>
__device__ Real warp_bracket_top(const Real* a, int64_t n) {
  Real low = a[0], coupling = 0;
  for (int64_t i = 1 + lane_index(); i < n; i += 32) {
    low = larger(low, a[i * n + i]);
    coupling = larger(coupling, a[i * n + i - 1]);
  }
  low = warp_largest(low);
  Real high = low + 2 * sqrt(warp_largest(coupling));  // Gershgorin's bound
#pragma unroll 1
  for (int bits = 0; bits <= kDigits<Real> + 1; bits += 5) {
    // A point is above every eigenvalue if and only if all pivots of (point I - A) are positive.
    const Real point = low + (high - low) * (Real(lane_index() + 1) / 33);
    Real pivot = point - a[0];
    for (int64_t i = 1; i < n && pivot > 0; ++i) pivot = point - a[i * n + i] - a[i * n + i - 1] / pivot;
    low = warp_largest(pivot > 0 ? low : point);
    high = -warp_largest(pivot > 0 ? -point : -high);
  }
  return high;
}

// Destroys the matrix. Only the first warp receives the result.
template <class Real>
__device__ Real block_largest_eigenvalue(Real* a, int64_t n) {
  __syncthreads();  // the caller has written the matrix
  block_tridiagonalise(a, n);
  __syncthreads();  // the subdiagonal is written
  const Real top = warp_index() == 0 ? warp_bracket_top(a, n) : 0;
  __syncthreads();  // the caller may write the next matrix
  return top;
}

}  // namespace lipkern::cuda
