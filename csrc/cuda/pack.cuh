// The Gram's factors, split and cut into chunks that a block can copy straight into shared memory.
#pragma once
#include <vector>

#include "common/backend.h"
#include "cuda/split.cuh"

namespace lipkern::cuda {

constexpr int kChunkRows = 64, kChunkColumns = 32;

struct Chunk {
  uint4 octet[2][kChunkColumns / 8][kChunkRows];  // [kHi or kLo][column / 8][row]
  float scale[kChunkRows];                        // undoes each row's scaling
};

// One factor's place among a panel's chunks, and the constant added to its dot products.
// Factors come in pairs, one pair a term: the narrower one is held, and the wider streamed past it.
struct Span {
  int first, end;
  float offset;
};

// Where one side of a factor is read: row r of matrix m starts at
// data + r / repeat * row_stride + m * matrix_stride.
struct Source {
  const float* data;
  int64_t width, repeat, row_stride, matrix_stride;
  Span span;
};

enum class Side { kLeft, kRight };

std::vector<Source> list_sources(const GramJob& job, Side side);

// One side of the Gram, as chunks [matrices, panels, chunks_per_panel]. A panel is 64 rows.
struct Packed {
  Chunk* chunks;
  int64_t rows;
  int chunks_per_panel;

  __host__ __device__ int64_t panels() const { return ceil_div(rows, kChunkRows); }
  __host__ __device__ int64_t chunks_per_matrix() const { return panels() * chunks_per_panel; }
  __device__ Chunk* panel(int matrix, int64_t index) const {
    return chunks + matrix * chunks_per_matrix() + index * chunks_per_panel;
  }
};

// Packs `matrices` matrices from `first_matrix` on, and writes each source's span to `spans`.
void pack(const std::vector<Source>& sources, int64_t first_matrix, int matrices, const Packed& packed,
          Span* spans, const Context& context);

}  // namespace lipkern::cuda
