// Matrix products over activations in shared memory, one row per edge slot. All sizes are multiples of four.
#pragma once

#include "core/quad.cuh"
#include "core/warp.cuh"
#include "edge_attention/edge_attention.h"

namespace meshattn::cuda {

// Rows are an odd number of quads apart, so threads that each read their own row use different banks.
template <class T>
struct SlotRows {
  T* data;
  int width;

  static MESHATTN_INLINE int pitch(int width) { return width + 4; }
  __device__ __forceinline__ T* operator[](int slot) const { return data + slot * pitch(width); }
};

// One thread's row times right (depth, width), which a whole warp reads in step. Calls finish(column, quad).
template <class T, class Finish>
__device__ __forceinline__ void multiply_row(const T* row, int depth, const T* right, int width,
                                             Finish finish) {
  for (int column = 0; column < width; column += kWidthStep) {
    Quad<T> sums[kWidthStep / 4] = {};
#pragma unroll 1
    for (int step = 0; step < depth; step += 4) {
      const Quad<T> factors = quad(row + step);
#pragma unroll
      for (int d = 0; d < 4; ++d) {
#pragma unroll
        for (int q = 0; q < kWidthStep / 4; ++q) {
          const Quad<T> others = quad(right + (step + d) * width + column + 4 * q);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            sums[q].at[i] = multiply_add(factors.at[d], others.at[i], sums[q].at[i]);
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kWidthStep / 4; ++q) finish(column + 4 * q, sums[q]);
  }
}

// The block adds transpose(left) @ right to sums (height, right.width). Four lanes share each 4 x 4 square of
// the result and take every fourth slot.
template <class T>
__device__ __forceinline__ void add_outer_products(SlotRows<T> left, int height, SlotRows<T> right, int slots,
                                                   T* sums) {
  const int across = right.width / 4, squares = height / 4 * across, part = threadIdx.x % 4;
  for (int first = warp_id() * (kWarpSize / 4); first < squares; first += blockDim.x / 4) {
    const int square = first + lane_id() / 4, row = square / across * 4, column = square % across * 4;
    const bool active = square < squares;
    Quad<T> products[4] = {};
    for (int slot = part; active && slot < slots; slot += 4) {
      const Quad<T> factors = quad(left[slot] + row), others = quad(right[slot] + column);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          products[r].at[i] = multiply_add(factors.at[r], others.at[i], products[r].at[i]);
        }
      }
    }
    T* destination = sums + (row + part) * right.width + column;
    Quad<T> total = active ? quad(destination) : Quad<T>{};
#pragma unroll
    for (int r = 0; r < 4; ++r) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const T sum = warp_sum<4>(products[r].at[i]);
        if (r == part) total.at[i] += sum;
      }
    }
    if (active) quad(destination) = total;
  }
}

// The block adds each column's sum over the slots to `sums`.
template <class T>
__device__ __forceinline__ void add_column_sums(SlotRows<T> rows, int slots, T* sums) {
  constexpr int kParts = 8;
  const int part = threadIdx.x % kParts;
  for (int column = threadIdx.x / kParts; column < rows.width; column += blockDim.x / kParts) {
    T sum = 0;
    for (int slot = part; slot < slots; slot += kParts) sum += rows[slot][column];
    sum = warp_sum<kParts>(sum);
    if (part == 0) sums[column] += sum;
  }
}

}  // namespace meshattn::cuda
