// The largest eigenvalue of each positive semidefinite matrix, from its lower triangle.
//
// Shapes: matrices [count, n, n] to largest [count], in float32 or float64.
// Work: a block takes one matrix at a time, scales it by a power of two and solves it by tridiagonal.cuh.
// Memory: n (n + 1) numbers a block, in shared memory if they fit. Otherwise they are in the workspace,
// and there is at most one block to a multiprocessor.
#include "cuda/kernels.h"
#include "cuda/tridiagonal.cuh"

namespace lipkern::cuda {
namespace {

template <class Real>
__global__ void __launch_bounds__(kMaxEigenThreads)
    kernel_eigenvalues(const EigenvaluesJob job, Real* workspace) {
  const int64_t n = job.size;
  Real* work =
      workspace ? workspace + blockIdx.x * eigen_work_size(n) : reinterpret_cast<Real*>(ptx::shared_memory());
  for (int64_t index = blockIdx.x; index < job.count; index += gridDim.x) {
    const Real* matrix = static_cast<const Real*>(job.matrices) + index * n * n;
    Real bound = 0;
    for (int64_t i = 0; i < n; ++i)
      for (int64_t j = lane_index(); j <= i; j += 32) bound = larger(bound, fabs(matrix[i * n + j]));
    bound = warp_largest(bound);

    Real top = NAN;
    if (bound < INFINITY) {
      const int exponent = binary_exponent(bound);
      for (int64_t i = 0; i < n; ++i)
        for (int64_t j = threadIdx.x; j <= i; j += blockDim.x)
          work[i * n + j] = work[j * n + i] = ldexp(matrix[i * n + j], -exponent);
      top = ldexp(block_largest_eigenvalue(work, n), exponent);
    }
    if (threadIdx.x == 0) static_cast<Real*>(job.largest)[index] = top;
  }
}

template <class Real>
void launch(const EigenvaluesJob& job, const Context& context) {
  const ptx::Device device = ptx::describe_device(context.device);
  const int64_t size = eigen_work_size(job.size), bytes = size * int64_t(sizeof(Real));
  const bool in_shared = bytes <= device.shared_bytes;
  const int64_t blocks =
      std::min<int64_t>(job.count, device.multiprocessors * (in_shared ? kEigenBlocksPerMultiprocessor : 1));
  Real* workspace = in_shared ? nullptr : allocate<Real>(context, blocks * size);
  ptx::launch(context, kernel_eigenvalues<Real>, dim3(unsigned(blocks)), eigen_threads(job.size),
              in_shared ? int(bytes) : 0, job, workspace);
}

}  // namespace

void eigenvalues(const EigenvaluesJob& job, const Context& context) {
  if (job.precision == Precision::kFloat32)
    launch<float>(job, context);
  else
    launch<double>(job, context);
}

}  // namespace lipkern::cuda
