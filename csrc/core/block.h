// A block of a matrix product, held in SIMD registers.
#pragma once

#include "core/simd.h"

namespace meshattn::MESHATTN_TARGET {

// Two vectors in each row of a block take three quarters of the registers.
constexpr int kBlockRows = kVectorBytes == 64 ? 12 : 6;
template <class T>
constexpr int kBlockColumns = 2 * kLanes<T>;

template <class T, int kVectors = 2, int kRows = kBlockRows>
struct Block {
  Vector<T> sums[kRows][kVectors];

  // Calls visit(sum, row, column) for each vector.
  template <class Visit>
  MESHATTN_INLINE void for_each(Visit visit) {
    MESHATTN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      MESHATTN_UNROLL
      for (int part = 0; part < kVectors; ++part) {
        visit(sums[row][part], row, part * kLanes<T>);
      }
    }
  }

  MESHATTN_INLINE void clear() {
    for_each([](Vector<T>& sum, int, int) { sum = Vector<T>{}; });
  }

  // Adds scalars[row * row_stride + k * step] * vectors[k * vector_step + column] for k below `depth`.
  MESHATTN_INLINE void add_products(const T* scalars, int64_t row_stride, int64_t step, const T* vectors,
                                    int64_t vector_step, int64_t depth) {
    _Pragma("GCC unroll 2") for (; depth > 0; --depth, scalars += step, vectors += vector_step) {
      for_each([&](Vector<T>& sum, int row, int column) {
        sum = multiply_add(splat(scalars[row * row_stride]), load(vectors + column), sum);
      });
    }
  }
};

}  // namespace meshattn::MESHATTN_TARGET
