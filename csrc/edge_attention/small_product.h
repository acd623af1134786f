// The register-blocked matrix product behind every layer and gradient of the CPU kernels.
#pragma once

#include "core/simd.h"

namespace meshattn::MESHATTN_TARGET {

// The left factor is read one element at a time, so it may be transposed. A row step that is known when
// compiling frees a register for each row of a block.
template <class T, int fixed_row_step = 0>
struct LeftFactor {
  const T* data;
  int64_t depth_step, row_step = fixed_row_step;

  MESHATTN_INLINE int64_t offset_of(int64_t row) const {
    return row * (fixed_row_step ? fixed_row_step : row_step);
  }
};

// Its width is whole vectors.
template <class T>
struct RightFactor {
  const T* data;
  int64_t depth, width, pitch = width;
};

template <int rows, int vectors, class Left, class T, class Finish>
MESHATTN_INLINE void multiply_block(Left left, RightFactor<T> right, int64_t row, int64_t column,
                                    Finish finish) {
  Vector<T> sums[rows][vectors] = {};
  const T* factors = left.data + left.offset_of(row);
  right.data += column;
  do {
    Vector<T> others[vectors];
    MESHATTN_UNROLL
    for (int v = 0; v < vectors; ++v) others[v] = load(right.data + v * kLanes<T>);
    MESHATTN_UNROLL
    for (int r = 0; r < rows; ++r) {
      const Vector<T> factor = splat(factors[left.offset_of(r)]);
      MESHATTN_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(factor, others[v], sums[r][v]);
    }
    factors += left.depth_step;
    right.data += right.pitch;
  } while (--right.depth);
  MESHATTN_UNROLL
  for (int r = 0; r < rows; ++r) {
    MESHATTN_UNROLL
    for (int v = 0; v < vectors; ++v) finish(row + r, column + v * kLanes<T>, sums[r][v]);
  }
}

// Calls finish(row, column, vector) over `height` rows of left @ right, with `accumulators` vectors in
// registers. Rows are rounded up, to a multiple of `accumulators` at most, so the left factor and the result
// need that much room.
template <int accumulators, class Left, class T, class Finish>
__attribute__((noinline)) void multiply(const Left left, const RightFactor<T> right, int64_t height,
                                        const Finish finish) {
  int64_t column = 0;
  for (; column + 2 * kLanes<T> <= right.width; column += 2 * kLanes<T>) {
    for (int64_t row = 0; row < height; row += accumulators / 2) {
      multiply_block<accumulators / 2, 2>(left, right, row, column, finish);
    }
  }
  if (column == right.width) return;
  for (int64_t row = 0; row < height; row += accumulators) {
    multiply_block<accumulators, 1>(left, right, row, column, finish);
  }
}

}  // namespace meshattn::MESHATTN_TARGET
