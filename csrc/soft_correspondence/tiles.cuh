// One tile of the kernel in a block's registers.
//
// A tile is built by the same instructions whichever way it is then reduced, so every sweep sees the same
// bits.
#pragma once

#include "core/patch.cuh"
#include "core/warp.cuh"
#include "soft_correspondence/device.h"

namespace meshattn::cuda::tiles {

using sinkhorn::kRunLength;
using sinkhorn::Matrix;
using sinkhorn::Stage;

static_assert(kRunLength == kStagedDepth);

// A thread's entries of a vector of this block's problem, with `padding` past its end.
template <int kCount, class T>
__device__ __forceinline__ void load_entries(T (&entries)[kCount], Matrix<T> vector, int64_t first,
                                             int64_t end, T padding) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    entries[index] = first + index < end ? vector.or_zero(blockIdx.z, first + index) : padding;
  }
}

// Copies one run of channels of a tile's points to shared memory, channel-major and padded with zeros.
template <class T>
__device__ __forceinline__ void stage_run(T* staged, Matrix<T> points, int64_t first, int64_t end,
                                          int64_t run, int64_t depth) {
  const int channel = threadIdx.x % kRunLength;
#pragma unroll
  for (int pass = 0; pass < kSide * kRunLength / kThreads; ++pass) {
    const int point = pass * (kThreads / kRunLength) + threadIdx.x / kRunLength;
    const bool inside = first + point < end && run + channel < depth;
    staged[channel * kPitch + point] = inside ? points(blockIdx.z, first + point, run + channel) : T(0);
  }
}

// Adds one run of the product of `rows` and `columns`, which have as many points as the kernel's two sides.
template <class T>
__device__ __forceinline__ void add_run(Patch<T>& sums, const sinkhorn::GibbsKernel<T>& kernel,
                                        Matrix<T> rows, Matrix<T> columns, int64_t top, int64_t left,
                                        int64_t run, int64_t depth, T* staging) {
  T* staged_columns = staging + kRunLength * kPitch;
  __syncthreads();
  stage_run(staging, rows, top, kernel.rows, run, depth);
  stage_run(staged_columns, columns, left, kernel.columns, run, depth);
  __syncthreads();
  const int length = int(smaller<int64_t>(depth - run, kRunLength));
  add_staged_products(sums, staging, staged_columns, length);
}

template <class T>
__device__ __forceinline__ void compute_logits(Patch<T>& patch, const sinkhorn::GibbsKernel<T>& kernel,
                                               int64_t top, int64_t left, T* staging) {
  T bias[kQuad];
  load_entries(bias, kernel.bias, left + patch_left(), kernel.columns, -kInfinity<T>);
  const int rows = int(smaller<int64_t>(kernel.rows - top, kSide)) - patch_top();
  for_patch([&](int row, int column) { patch[row].at[column] = row < rows ? bias[column] : -kInfinity<T>; });
  if (kernel.dimension <= kRunLength) {
    return add_run(patch, kernel, kernel.x, kernel.y, top, left, 0, kernel.dimension, staging);
  }
  for (int64_t run = 0; run < kernel.dimension; run += kRunLength) {
    Patch<T> sums = {};
    add_run(sums, kernel, kernel.x, kernel.y, top, left, run, kernel.dimension, staging);
    for_patch([&](int row, int column) { patch[row].at[column] += sums[row].at[column]; });
  }
}

// Where tiles come from. Blocks go by (the tiles that they own, a share of the other side, problem).
template <class T>
struct Source {
  sinkhorn::GibbsKernel<T> kernel;
  sinkhorn::Weights<T> weights;
  T* store;  // null when streaming; otherwise whole tiles, each in the order of its threads' registers
  Stage held, wanted;

  // Every thread of the block must call it. Entries past an edge are -infinity as logits, and then 0.
  // `wanted` must not be after kLastStage, whose later stages are compiled out.
  template <Stage kLastStage = Stage::weighted>
  __device__ __forceinline__ void build(Patch<T>& patch, int64_t top, int64_t left, T* staging) const {
    if (held == Stage::empty) {
      compute_logits(patch, kernel, top, left, staging);
    } else {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) patch[row] = stored(top, left, row);
    }
    if (kLastStage >= Stage::kernel && held < Stage::kernel && wanted >= Stage::kernel)
      exponentiate(patch, top, left);
    if (kLastStage == Stage::weighted && held < Stage::weighted && wanted == Stage::weighted)
      apply_weights(patch, top, left, staging);
    if (store && held < wanted) {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) stored(top, left, row) = patch[row];
    }
  }

 private:
  __device__ __forceinline__ Quad<T>& stored(int64_t top, int64_t left, int row) const {
    const int64_t height = round_up(kernel.rows, kSide), width = round_up(kernel.columns, kSide);
    T* tile = store + (blockIdx.z * height + top) * width + left * kSide;
    return quad(tile + (row * kThreads + threadIdx.x) * kQuad);
  }

  __device__ __forceinline__ void exponentiate(Patch<T>& patch, int64_t top, int64_t left) const {
    T row_offsets[kThreadRows], column_offsets[kQuad];
    load_entries(row_offsets, kernel.row_offsets, top + patch_top(), kernel.rows, T(0));
    load_entries(column_offsets, kernel.column_offsets, left + patch_left(), kernel.columns, T(0));
    for_patch([&](int row, int column) {
      T& entry = patch[row].at[column];
      entry = sinkhorn::kernel_entry(entry, row_offsets[row], column_offsets[column]);
    });
  }

  __device__ __forceinline__ void apply_weights(Patch<T>& patch, int64_t top, int64_t left,
                                                T* staging) const {
    Patch<T> sums = {};
    for (int64_t run = 0; run < weights.rank; run += kRunLength) {
      add_run(sums, kernel, weights.left, weights.right, top, left, run, weights.rank, staging);
    }
    for_patch([&](int row, int column) { patch[row].at[column] *= sums[row].at[column]; });
  }
};

}  // namespace meshattn::cuda::tiles
