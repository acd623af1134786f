// A square tile of a matrix product, held in a block's registers as a patch for each thread.
#pragma once

#include "core/quad.cuh"

namespace meshattn::cuda::tiles {

// A thread holds 8 rows by 4 columns, so three vector loads from shared memory feed 32 multiply-adds.
constexpr int kSide = 64, kThreads = 128, kThreadRows = 8, kQuad = 4;
constexpr int kThreadsAcross = kSide / kQuad;
constexpr int kPitch = kSide + kQuad;  // keeps quads aligned, and spreads a transposing store over the banks
constexpr int kStagedDepth = 16, kStagingSize = 2 * kStagedDepth * kPitch;

template <class T>
using Patch = Quad<T>[kThreadRows];

__device__ __forceinline__ int patch_top() { return threadIdx.x / kThreadsAcross * kThreadRows; }

__device__ __forceinline__ int patch_left() { return threadIdx.x % kThreadsAcross * kQuad; }

template <class Visit>
__device__ __forceinline__ void for_patch(Visit visit) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
#pragma unroll
    for (int column = 0; column < kQuad; ++column) visit(row, column);
  }
}

// Both operands lie in shared memory, as `length` rows that are kPitch apart.
template <class T>
__device__ __forceinline__ void add_staged_products(Patch<T>& sums, T* staged_rows, T* staged_columns,
                                                    int length) {
  // Unrolled, the float64 kernels spill registers from sm_100 on.
  [[maybe_unused]] constexpr int kUnrollCount = sizeof(T) == sizeof(float) ? 4 : 1;
#pragma unroll kUnrollCount
  for (int k = 0; k < length; ++k) {
    T* of_rows = staged_rows + k * kPitch + patch_top();
    const Quad<T> of_row[] = {quad(of_rows), quad(of_rows + kQuad)};
    const Quad<T> of_column = quad(staged_columns + k * kPitch + patch_left());
    for_patch([&](int row, int column) {
      T& sum = sums[row].at[column];
      sum = multiply_add(of_row[row / kQuad].at[row % kQuad], of_column.at[column], sum);
    });
  }
}

}  // namespace meshattn::cuda::tiles
