// The Hadamard Gram  K = sum over terms of (A1 A2^T + offset) * (G1 G2^T),  elementwise, in float32.
//
// Shapes: one matrix [rows, columns], or one for each output, from the chunks that pack.cu makes.
// Work: a block takes a 128 x 128 tile and each of its 8 warps 64 x 32. For each term it holds the
// narrower factor's dot products in registers and streams the wider factor past them, so K is written
// once. Tiles run in patches of 8 x 8, whose chunks stay in L2. A symmetric K is computed on and below
// the diagonal, and mirrored. With fewer tiles than multiprocessors the streamed factors are dealt
// into slices, whose partial sums a second kernel adds in order.
// Memory: 99 KB of shared memory, for 3 stages of 4 chunks. The workspace holds the packed factors,
// and at most two tiles of partial sums for each multiprocessor.
#include <algorithm>
#include <stdexcept>

#include "cuda/kernels.h"
#include "cuda/pack.cuh"

namespace lipkern::cuda {
namespace {

constexpr int kSidePanels = 2, kSide = kSidePanels * kChunkRows, kPatchSide = 8;
constexpr int kWarpRows = kChunkRows, kWarpColumns = 32, kWarpsAcross = kSide / kWarpColumns;
constexpr int kThreads = 32 * kSidePanels * kWarpsAcross, kStages = 3;
constexpr int kChunkVectors = sizeof(Chunk) / sizeof(uint4);
constexpr int kMinChunksPerSlice = 4;
constexpr int64_t kPackedBytesPerMultiprocessor = 1 << 20;  // when the matrices can be taken in turns

struct Stage {
  Chunk left[kSidePanels], right[kSidePanels];
};
constexpr int kSharedBytes = kStages * sizeof(Stage);
static_assert(kSharedBytes <= 99 * 1024, "the allowance of the smallest cards of compute capability 8");

struct Destination {
  float* data;
  int64_t slice_stride, matrix_stride, row_stride;
};

// The grid is (tiles in whole patches, matrices, slices).
struct GramArguments {
  Packed left, right;
  const Span* spans;
  int factors;
  bool symmetric;
  int patch_rows, patch_columns;  // in tiles
  Destination out;
};

struct Corner {
  int64_t row, column;
};

__device__ Corner tile_corner(const GramArguments& job) {
  const int patch_tiles = job.patch_rows * job.patch_columns, tile = blockIdx.x % patch_tiles;
  const int64_t patch = blockIdx.x / patch_tiles,
                across = ceil_div(job.right.rows, job.patch_columns * kSide);
  Corner place{patch / across, patch % across};
  if (job.symmetric) {
    place.row = int64_t((sqrt(8.0 * patch + 1) - 1) / 2);
    place.column = patch - place.row * (place.row + 1) / 2;
  }
  return {(place.row * job.patch_rows + tile / job.patch_columns) * kSide,
          (place.column * job.patch_columns + tile % job.patch_columns) * kSide};
}

// Brings this block's chunks into shared memory, in the order of use and two steps ahead of it.
class Pipeline {
 public:
  __device__ Pipeline(const GramArguments& job, Corner tile) : job_(job), end_(job.spans[0].end) {
#pragma unroll
    for (int p = 0; p < kSidePanels; ++p) {  // a panel beyond the matrix repeats the last, and is not used
      left_[p] = job.left.panel(blockIdx.y, min(tile.row / kChunkRows + p, job.left.panels() - 1));
      right_[p] = job.right.panel(blockIdx.y, min(tile.column / kChunkRows + p, job.right.panels() - 1));
    }
#pragma unroll 1
    for (int s = 0; s < kStages - 1; ++s) fill(s);
  }

  // Each call must be followed by one refill().
  __device__ __forceinline__ const Stage& block_next() {
    ptx::copy_wait<kStages - 2>();
    __syncthreads();  // this stage has landed for everyone, and everyone has left the one refilled next
    current_ = (current_ + 1) % kStages;
    return stage(current_);
  }

  __device__ __forceinline__ void refill() { fill((current_ + kStages - 1) % kStages); }

 private:
  static __device__ Stage& stage(int s) { return reinterpret_cast<Stage*>(ptx::shared_memory())[s]; }

  static __device__ __forceinline__ void copy(Chunk& to, const Chunk& from) {
#pragma unroll
    for (int i = 0; i < kChunkVectors; i += kThreads)
      if (i + kThreads <= kChunkVectors || i + threadIdx.x < kChunkVectors)
        ptx::copy_async(reinterpret_cast<uint4*>(&to) + threadIdx.x + i,
                        reinterpret_cast<const uint4*>(&from) + threadIdx.x + i);
  }

  __device__ __forceinline__ void fill(int s) {
    while (chunk_ >= end_ && factor_ + 1 < job_.factors) {
      chunk_ = end_ + (++factor_ % 2 ? blockIdx.z : 0);
      end_ = job_.spans[factor_].end;
    }
    if (chunk_ < end_) {
#pragma unroll
      for (int p = 0; p < kSidePanels; ++p) {
        copy(stage(s).left[p], left_[p][chunk_]);
        copy(stage(s).right[p], right_[p][chunk_]);
      }
      chunk_ += factor_ % 2 ? gridDim.z : 1;
    }
    ptx::copy_commit();  // even if empty, since copy_wait counts groups
  }

  const GramArguments& job_;
  const Chunk *left_[kSidePanels], *right_[kSidePanels];
  int end_, factor_ = 0, chunk_ = 0, current_ = kStages - 1;
};

// A lane's share of a warp's 64 x 32: element e of the 16 x 8 piece (m, n) is number 16 m + 4 n + e.
constexpr int kShare = 64;
__device__ constexpr int share_row(int i) { return i / 16 * 16 + i / 2 % 2 * 8; }
__device__ constexpr int share_column(int i) { return i / 4 % 4 * 8 + i % 2; }

// Calls use(i, dot) for this lane's dot products between the rows of `left` and 32 rows of `right`.
template <class Use>
__device__ __forceinline__ void warp_dots(const Chunk& left, const Chunk& right, int right_row,
                                          Pipeline& pipeline, Use use) {
  const int lane = lane_index();
  uint32_t b[4][2][4];
  float2 right_scale[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    ptx::ldmatrix(b[n][kHi], &right.octet[kHi][lane / 8][right_row + 8 * n + lane % 8]);
    ptx::ldmatrix(b[n][kLo], &right.octet[kLo][lane / 8][right_row + 8 * n + lane % 8]);
    right_scale[n] = *reinterpret_cast<const float2*>(&right.scale[right_row + 8 * n + lane % 4 * 2]);
  }
#pragma unroll
  for (int m = 0; m < 4; ++m) {
    uint32_t a[2][2][4];
#pragma unroll
    for (int part = kLo; part >= kHi; --part)
#pragma unroll
      for (int k = 0; k < 2; ++k)
        ptx::ldmatrix(a[k][part], &left.octet[part][2 * k + lane / 16][16 * m + lane % 16]);
    float dots[4][4] = {};
    const auto multiply = [&](int left_part, int right_part) {
#pragma unroll
      for (int k = 0; k < 2; ++k)
#pragma unroll
        for (int n = 0; n < 4; ++n)
          ptx::mma(dots[n], a[k][left_part], b[n][right_part][2 * k], b[n][right_part][2 * k + 1]);
    };
    multiply(kLo, kHi);  // small terms first, since tensor cores truncate against the largest
    multiply(kHi, kLo);
    multiply(kHi, kHi);
    if (m == 0) pipeline.refill();  // behind the first products, so that the tensor cores start at once
    const float left_scale[2] = {left.scale[16 * m + lane / 4], left.scale[16 * m + lane / 4 + 8]};
#pragma unroll
    for (int n = 0; n < 4; ++n)
#pragma unroll
      for (int e = 0; e < 4; ++e)
        use(16 * m + 4 * n + e,
            dots[n][e] * left_scale[e / 2] * (e % 2 ? right_scale[n].y : right_scale[n].x));
  }
}

__device__ __forceinline__ void store_share(const GramArguments& job, Corner warp,
                                            const float (&total)[kShare]) {
  float* out = job.out.data + blockIdx.z * job.out.slice_stride + blockIdx.y * job.out.matrix_stride;
  const int64_t stride = job.out.row_stride;
  const int64_t row = warp.row + lane_index() / 4, column = warp.column + lane_index() % 4 * 2;
  const bool inside = warp.row + kWarpRows <= job.left.rows && warp.column + kWarpColumns <= job.right.rows &&
                      (!job.symmetric || warp.column + kWarpColumns <= warp.row);
  if (inside && stride % 2 == 0 && reinterpret_cast<uintptr_t>(out) % sizeof(float2) == 0) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int64_t r = row + share_row(i), c = column + share_column(i);
      if (i % 2 == 0) *reinterpret_cast<float2*>(&out[r * stride + c]) = {total[i], total[i | 1]};
      if (job.symmetric) out[c * stride + r] = total[i];
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kShare; ++i) {
    const int64_t r = row + share_row(i), c = column + share_column(i);
    if (r >= job.left.rows || c >= job.right.rows || (job.symmetric && c > r)) continue;
    out[r * stride + c] = total[i];
    if (job.symmetric && c < r) out[c * stride + r] = total[i];
  }
}

__global__ void __launch_bounds__(kThreads, 1) kernel_gram(const __grid_constant__ GramArguments job) {
  const auto is_needed = [&](Corner corner, int rows) {
    return corner.row < job.left.rows && corner.column < job.right.rows &&
           (!job.symmetric || corner.column < corner.row + rows);
  };
  const Corner tile = tile_corner(job);
  if (!is_needed(tile, kSide)) return;
  const int panel = warp_index() / kWarpsAcross, column = warp_index() % kWarpsAcross * kWarpColumns;
  const Corner warp{tile.row + panel * kWarpRows, tile.column + column};
  const bool computes = is_needed(warp, kWarpRows);

  Pipeline pipeline(job, tile);
  const auto block_consume = [&](auto use) {
    const Stage& stage = pipeline.block_next();
    if (computes)
      warp_dots(stage.left[panel], stage.right[column / kChunkRows], column % kChunkRows, pipeline, use);
    else
      pipeline.refill();
  };

  float total[kShare] = {}, held[kShare];
#pragma unroll 1
  for (int f = 0; f < job.factors; f += 2) {
    const Span narrow = job.spans[f], wide = job.spans[f + 1];
#pragma unroll
    for (int i = 0; i < kShare; ++i) held[i] = narrow.offset;
#pragma unroll 1
    for (int c = narrow.first; c < narrow.end; ++c) block_consume([&](int i, float dot) { held[i] += dot; });
    if (blockIdx.z == 0 && wide.offset != 0.f) {
#pragma unroll
      for (int i = 0; i < kShare; ++i) total[i] = fmaf(held[i], wide.offset, total[i]);
    }
#pragma unroll 1
    for (int c = wide.first + blockIdx.z; c < wide.end; c += gridDim.z)
      block_consume([&](int i, float dot) { total[i] = fmaf(held[i], dot, total[i]); });
  }
  if (computes) store_share(job, warp, total);
}

// The grid is (rows, matrices).
__global__ void __launch_bounds__(kSide)
    kernel_add_slices(const Destination partial, int slices, int64_t columns, const Destination out) {
  const float* from = partial.data + blockIdx.y * partial.matrix_stride + blockIdx.x * partial.row_stride;
  for (int64_t c = threadIdx.x; c < columns; c += kSide) {
    float sum = 0.f;
    for (int s = 0; s < slices; ++s) sum += from[s * partial.slice_stride + c];
    out.data[blockIdx.y * out.matrix_stride + blockIdx.x * out.row_stride + c] = sum;
  }
}

int64_t count_blocks(int64_t down, int64_t across, bool symmetric) {
  return symmetric ? down * (down + 1) / 2 : down * across;
}

int count_slices(const std::vector<Source>& sources, int64_t tiles, const ptx::Device& device) {
  int longest = 0;
  for (const Source& source : sources) longest = std::max(longest, source.span.end - source.span.first);
  return std::max(1, std::min(int(device.multiprocessors / tiles), longest / kMinChunksPerSlice));
}

}  // namespace

void gram(const GramJob& job, const Context& context) {
  const ptx::Device device = ptx::describe_device(context.device);
  if (device.major < 8 || job.precision != Precision::kFloat32)
    throw std::invalid_argument("the CUDA Gram needs compute capability 8.0 and float32 factors");
  const std::vector<Source> left_sources = list_sources(job, Side::kLeft);
  const std::vector<Source> right_sources = list_sources(job, Side::kRight);
  const int64_t matrices = job.paired ? 1 : job.outputs, per_sample = job.paired ? job.outputs : 1;
  const int64_t rows = job.rows * per_sample, columns = job.columns * per_sample;

  Packed left{nullptr, rows, left_sources.back().span.end}, right{nullptr, columns, left.chunks_per_panel};
  const int64_t bytes = (left.chunks_per_matrix() + right.chunks_per_matrix()) * int64_t(sizeof(Chunk));
  const int64_t batch =
      std::clamp<int64_t>(kPackedBytesPerMultiprocessor * device.multiprocessors / bytes, 1, matrices);
  left.chunks = allocate<Chunk>(context, batch * left.chunks_per_matrix());
  right.chunks = job.symmetric ? left.chunks : allocate<Chunk>(context, batch * right.chunks_per_matrix());
  Span* spans = allocate<Span>(context, 2 * job.count);

  const int64_t down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
  const int patch_rows = int(std::min<int64_t>(down, kPatchSide));
  const int patch_columns = int(std::min<int64_t>(across, kPatchSide));
  const int64_t patches =
      count_blocks(ceil_div(down, patch_rows), ceil_div(across, patch_columns), job.symmetric);
  const int slices = count_slices(left_sources, batch * count_blocks(down, across, job.symmetric), device);
  const Destination partial{slices > 1 ? allocate<float>(context, slices * batch * rows * columns) : nullptr,
                            batch * rows * columns, rows * columns, columns};

  for (int64_t first = 0; first < matrices; first += batch) {
    const int count = int(std::min(batch, matrices - first));
    pack(left_sources, first, count, left, spans, context);
    if (!job.symmetric) pack(right_sources, first, count, right, spans, context);
    const Destination out{static_cast<float*>(job.result) + first * job.matrix_stride, 0, job.matrix_stride,
                          job.row_stride};
    ptx::launch(context, kernel_gram, dim3(unsigned(patches * patch_rows * patch_columns), count, slices),
                kThreads, kSharedBytes,
                GramArguments{left, right, spans, int(2 * job.count), job.symmetric, patch_rows,
                              patch_columns, slices > 1 ? partial : out});
    if (slices > 1)
      ptx::launch(context, kernel_add_slices, dim3(unsigned(rows), count), kSide, 0, partial, slices, columns,
                  out);
  }
}

}  // namespace lipkern::cuda
