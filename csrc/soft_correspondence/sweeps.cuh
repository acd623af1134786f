// Kernels that multiply the tiles, or their transposes, by a vector or a matrix.
#pragma once

#include "soft_correspondence/tiles.cuh"

namespace meshattn::cuda::tiles {

// Each share of the other side leaves its own partial results, which a later kernel merges in order.
template <class T>
struct Partials {
  T* data;
  int64_t points, channels;  // points is a whole number of tiles
  int shares;
  T* peaks;  // with an online softmax, the largest logit that each share saw in each row

  __device__ __forceinline__ T& operator()(int64_t problem, int share, int64_t point, int64_t channel) const {
    return data[((problem * shares + share) * points + point) * channels + channel];
  }

  __device__ __forceinline__ T& peak(int64_t problem, int share, int64_t point) const {
    return peaks[(problem * shares + share) * points + point];
  }
};

template <class T, class Ring>
__global__ void __launch_bounds__(kThreads) reduce_rows(Source<T> source, Matrix<T> input, Partials<T> out) {
  MESHATTN_SHARED(T, staging, kStagingSize);
  const int64_t top = int64_t(blockIdx.x) * kSide;
  T totals[kThreadRows];
#pragma unroll
  for (T& total : totals) total = T(Ring::identity);
  for (int64_t left = blockIdx.y * kSide; left < source.kernel.columns; left += gridDim.y * kSide) {
    Patch<T> patch;
    source.build(patch, top, left, staging);
    T inputs[kQuad];
    load_entries(inputs, input, left + patch_left(), source.kernel.columns, T(0));
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      T total = T(Ring::identity);
#pragma unroll
      for (int column = 0; column < kQuad; ++column) {
        total = Ring::include(patch[row].at[column], inputs[column], total);
      }
      totals[row] = Ring::merge(total, totals[row]);
    }
  }
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const T total = warp_reduce<kThreadsAcross>(totals[row], [](T a, T b) { return Ring::merge(a, b); });
    if (patch_left() == 0) out(blockIdx.z, blockIdx.y, top + patch_top() + row, 0) = total;
  }
}

template <class T, class Ring>
__global__ void __launch_bounds__(kThreads)
    reduce_columns(Source<T> source, Matrix<T> input, Partials<T> out) {
  MESHATTN_SHARED(T, staging, kStagingSize);
  const int64_t left = int64_t(blockIdx.x) * kSide;
  Quad<T> totals;
#pragma unroll
  for (T& total : totals.at) total = T(Ring::identity);
  for (int64_t top = blockIdx.y * kSide; top < source.kernel.rows; top += gridDim.y * kSide) {
    Patch<T> patch;
    source.build(patch, top, left, staging);
    T inputs[kThreadRows];
    load_entries(inputs, input, top + patch_top(), source.kernel.rows, T(0));
#pragma unroll
    for (int column = 0; column < kQuad; ++column) {
      T total = T(Ring::identity);
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        total = Ring::include(patch[row].at[column], inputs[row], total);
      }
      totals.at[column] = Ring::merge(total, totals.at[column]);
    }
  }
  __syncthreads();
  quad(staging + threadIdx.x * kQuad) = totals;
  __syncthreads();
  if (threadIdx.x >= kSide) return;
  T total = T(Ring::identity);
  for (int group = 0; group < kSide / kThreadRows; ++group) {
    total = Ring::merge(staging[group * kSide + threadIdx.x], total);
  }
  out(blockIdx.z, blockIdx.y, left + threadIdx.x, 0) = total;
}

// A block multiplies each tile by up to kSlices slices of this many channels, a thread taking 4 points by 4.
constexpr int kSliceChannels = 32;
constexpr int kMultiplySharedSize = kSide * kPitch + kStagingSize + kSide;
static_assert(kSide * kSliceChannels <= kStagingSize);

// Lays the tile out in shared memory as [point of the other side][own point].
template <bool kToRows, class T>
__device__ __forceinline__ void share_patch(T* tile, const Patch<T>& patch) {
  if constexpr (kToRows) {
    for_patch([&](int row, int column) {
      tile[(patch_left() + column) * kPitch + patch_top() + row] = patch[row].at[column];
    });
  } else {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      quad(tile + (patch_top() + row) * kPitch + patch_left()) = patch[row];
    }
  }
}

// One step of an online log-sum-exp: exponentiates logits against their rows' peaks so far, and leaves in
// `rescales` the factor by which each row's earlier sums must shrink.
template <class T>
__device__ __forceinline__ void exponentiate_online(Patch<T>& patch, T (&peaks)[kThreadRows], T* rescales) {
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    T peak = peaks[row];
#pragma unroll
    for (T logit : patch[row].at) peak = larger(logit, peak);
    peak = warp_max<kThreadsAcross>(peak);
    if (patch_left() == 0) rescales[patch_top() + row] = power_of_two(peaks[row] - peak);
    peaks[row] = peak;
#pragma unroll
    for (T& entry : patch[row].at) entry = power_of_two(entry - peak);
  }
}

enum class Direction { to_columns, to_rows, to_rows_online };

// Without a stated number of blocks, the compiler spills registers to fit more of them.
template <class T, Direction kDirection, int kSlices>
__global__ void __launch_bounds__(kThreads, 2)
    multiply(Source<T> source, Matrix<T> operand, Partials<T> out) {
  constexpr bool kToRows = kDirection != Direction::to_columns,
                 kOnline = kDirection == Direction::to_rows_online;
  MESHATTN_DYNAMIC_SHARED(T, tile);
  T* staging = tile + kSide * kPitch;
  [[maybe_unused]] T* rescales = staging + kStagingSize;
  [[maybe_unused]] T peaks[kThreadRows];
#pragma unroll
  for (T& peak : peaks) peak = -kLargestFinite<T>;
  constexpr int kQuadsPerSlice = kSliceChannels / kQuad;
  const int own_point = threadIdx.x / kQuadsPerSlice * kQuad,
            own_channel = threadIdx.x % kQuadsPerSlice * kQuad;
  const int64_t own = int64_t(blockIdx.x) * kSide,
                others = kToRows ? source.kernel.columns : source.kernel.rows;
  Quad<T> totals[kSlices][kQuad] = {};
  const auto store_totals = [&] {
#pragma unroll
    for (int index = 0; index < kSlices * kQuad * kQuad; ++index) {
      const int slice = index / (kQuad * kQuad), point = index / kQuad % kQuad, lane = index % kQuad;
      const int channel = slice * kSliceChannels + own_channel + lane;
      if (channel < out.channels) {
        out(blockIdx.z, blockIdx.y, own + own_point + point, channel) = totals[slice][point].at[lane];
      }
    }
  };
  // Float64 accumulates in `out`, starting from zero, since its totals would spill from sm_100 on.
  constexpr bool kHasRegisterTotals = sizeof(T) == sizeof(float);
  if constexpr (!kHasRegisterTotals) store_totals();
  for (int64_t other = blockIdx.y * kSide; other < others; other += gridDim.y * kSide) {
    Patch<T> patch;
    source.template build<kOnline ? Stage::logits : Stage::weighted>(patch, kToRows ? own : other,
                                                                     kToRows ? other : own, staging);
    __syncthreads();
    if constexpr (kOnline) exponentiate_online(patch, peaks, rescales);
    share_patch<kToRows>(tile, patch);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice * kSliceChannels >= out.channels) break;
      if (slice > 0) __syncthreads();
#pragma unroll 4
      for (int index = threadIdx.x; index < kSide * kSliceChannels; index += kThreads) {
        const int64_t point = other + index / kSliceChannels;
        const int channel = slice * kSliceChannels + index % kSliceChannels;
        staging[index] =
            point < others && channel < out.channels ? operand(blockIdx.z, point, channel) : T(0);
      }
      __syncthreads();
      Quad<T> sums[kQuad] = {};
#pragma unroll 8
      for (int k = 0; k < kSide; ++k) {
        const Quad<T> entries = quad(tile + k * kPitch + own_point);
        const Quad<T> values = quad(staging + k * kSliceChannels + own_channel);
#pragma unroll
        for (int index = 0; index < kQuad * kQuad; ++index) {
          T& sum = sums[index / kQuad].at[index % kQuad];
          sum = multiply_add(entries.at[index / kQuad], values.at[index % kQuad], sum);
        }
      }
#pragma unroll
      for (int index = 0; index < kQuad * kQuad; ++index) {
        const int channel = slice * kSliceChannels + own_channel + index % kQuad;
        if (!kHasRegisterTotals && channel >= out.channels) continue;
        T& total = kHasRegisterTotals ? totals[slice][index / kQuad].at[index % kQuad]
                                      : out(blockIdx.z, blockIdx.y, own + own_point + index / kQuad, channel);
        if constexpr (kOnline) total *= rescales[own_point + index / kQuad];
        total += sums[index / kQuad].at[index % kQuad];
      }
    }
  }
  if (kOnline && patch_left() == 0) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      out.peak(blockIdx.z, blockIdx.y, own + patch_top() + row) = peaks[row];
  }
  if constexpr (kHasRegisterTotals) store_totals();
}

}  // namespace meshattn::cuda::tiles
