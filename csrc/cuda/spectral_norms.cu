// The largest singular value of each small matrix J: the root of the top eigenvalue of J J^T or J^T J,
// whichever is smaller.
//
// Shapes: matrices [runs, count, rows, columns] to norms [runs, count].
// Work: a block takes one matrix at a time. It scales J by a power of two, which keeps the squares in
// range, forms the product and solves it by tridiagonal.cuh.
// Memory: n (n + 1) floats of shared memory for the shorter side n, so 65 KB at most.
#include "cuda/kernels.h"
#include "cuda/split.cuh"
#include "cuda/tridiagonal.cuh"

namespace lipkern::cuda {
namespace {

__global__ void __launch_bounds__(kMaxEigenThreads) kernel_spectral_norms(const SpectralNormsJob job) {
  // J as n vectors: its rows or its columns.
  const bool by_rows = job.rows < job.columns;
  const int n = min(job.rows, job.columns), length = max(job.rows, job.columns);
  const int vector_stride = by_rows ? job.columns : 1, element_stride = by_rows ? 1 : job.columns;
  float* work = reinterpret_cast<float*>(ptx::shared_memory());
  for (int64_t index = blockIdx.x; index < job.runs * job.count; index += gridDim.x) {
    const float* matrix = job.matrices + index * n * length;
    float bound = 0.f;
    for (int i = lane_index(); i < n * length; i += 32) bound = larger(bound, fabsf(matrix[i]));
    bound = warp_largest(bound);

    float norm = bound;
    if (bound < INFINITY) {
      const Scale scale{min(max(binary_exponent(bound), -126), 126)};
      for (int entry = threadIdx.x; entry < n * n; entry += blockDim.x) {
        const float *left = matrix + entry / n * vector_stride, *right = matrix + entry % n * vector_stride;
        float dot = 0.f;
#pragma unroll 4
        for (int k = 0; k < length; ++k)
          dot = fmaf(left[k * element_stride] * scale.up(), right[k * element_stride] * scale.up(), dot);
        work[entry] = dot;
      }
      norm = sqrtf(block_largest_eigenvalue(work, n)) * scale.down();
    }
    if (threadIdx.x == 0) job.norms[index / job.count * job.run_stride + index % job.count] = norm;
  }
}

}  // namespace

void spectral_norms(const SpectralNormsJob& job, const Context& context) {
  const int n = std::min(job.rows, job.columns);
  const int64_t blocks =
      std::min<int64_t>(job.runs * job.count,
                        ptx::describe_device(context.device).multiprocessors * kEigenBlocksPerMultiprocessor);
  ptx::launch(context, kernel_spectral_norms, dim3(unsigned(blocks)), eigen_threads(n),
              int(eigen_work_size(n) * sizeof(float)), job);
}

}  // namespace lipkern::cuda
