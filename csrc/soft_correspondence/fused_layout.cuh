// How the fused passes (fused.h) partition the logits among blocks, and the workspace that both use.
//
// Side 0 is the rows and side 1 the columns.
#pragma once

#include "core/arena.h"
#include "core/warp.cuh"
#include "soft_correspondence/fused.h"

namespace meshattn::cuda::fused_sinkhorn {

// With 384 threads, and so 168 registers each, the backward kernel spills.
constexpr int kThreadCount = 256, kWarpCount = kThreadCount / kWarpSize;
constexpr int kGroupSize = 32;  // point counts are padded to a multiple of it
constexpr int kChunkSize = 16;  // and channel counts to a multiple of this
constexpr int kMaxTileSize = 192, kMaxDimension = kThreadCount;
constexpr int kMomentChannelCount = 8;

// A zero-padded matrix as (batch, chunk_count, point_count, kChunkSize), so that fragment loads are
// coalesced.
struct PackedMatrix {
  float* data;
  int point_count, chunk_count;

  static PackedMatrix allocate(Arena& arena, int64_t batch, int point_count, int64_t channel_count) {
    const int chunk_count = int(ceil_divide(channel_count, kChunkSize));
    return {arena.take<float>(batch * chunk_count * point_count * kChunkSize), point_count, chunk_count};
  }

  __device__ __forceinline__ float* get_address(int problem, int point, unsigned channel) const {
    const int64_t chunk = int64_t(problem) * chunk_count + channel / kChunkSize;
    return data + (chunk * point_count + point) * kChunkSize + channel % kChunkSize;
  }
};

// One side of a tiling. A block owns a region, which consists of one or more tiles.
struct Axis {
  int count, padded_count, region_size, region_count, tile_size;
  int partial_count;    // per point: the other side's region_count
  PackedMatrix points;  // centered and scaled
  float* offsets;       // (batch, padded_count); logit = row . column + row offset + column offset
  float2* partials;     // (batch, partial_count, padded_count)

  __device__ __forceinline__ int64_t get_partial_index(int problem, int partial, int point) const {
    return (int64_t(problem) * partial_count + partial) * padded_count + point;
  }
};

struct Tiling {
  Axis axes[2];
  bool is_resident;  // each block has at most one tile, which stays in shared memory between steps
};

// The partial results of weights @ operand for one Axis, and of the weights' sums.
struct PartialProduct {
  float* products;     // (batch, partial_count, padded_count, width)
  float* weight_sums;  // (batch, partial_count, padded_count)
  int width;

  static PartialProduct allocate(Arena& arena, int64_t batch, const Axis& axis, int64_t channel_count) {
    const int64_t count = batch * axis.partial_count * axis.padded_count;
    const int width = int(round_up(channel_count, kChunkSize));
    return {arena.take<float>(count * width), arena.take<float>(count), width};
  }
};

// A potential is exponent + log2(factor), with an integer exponent.
struct Potential {
  float exponent, factor;
};

// A softmax's weights are exp2(logit + exponent - peak) * factor * scale, with the previous step's Potential.
// `peak` is the maximum of logit + exponent, rounded up to an integer.
struct Normalizer {
  float peak, scale;

  // The factor's bounds apply only to padding and to a peak too large to have fractional digits.
  __device__ __forceinline__ Potential compute_potential() const {
    const float exponent = rintf(log2f(scale) - peak);
    return {exponent, fminf(fmaxf(scale * exp2f(-(exponent + peak)), 0.5f), 2)};
  }
};

__host__ __device__ constexpr int get_side(int step) { return 1 - step % 2; }

// Whether an operand is a single chunk. Its products then avoid the tensor cores, whose rounding errors would
// dominate with so few channels.
__host__ __device__ constexpr bool is_narrow(int channel_count) { return channel_count <= kChunkSize; }

// The shared memory that precedes the tile.
struct alignas(16) TileVectors {
  float exponents[kMaxTileSize], factors[kMaxTileSize], peaks[kMaxTileSize], scales[kMaxTileSize];
  float2 group_partials[kMaxTileSize / kGroupSize][kMaxTileSize];

  __device__ __forceinline__ void set_potential(int index, Potential potential) {
    exponents[index] = potential.exponent, factors[index] = potential.factor;
  }
};

// The shared memory of the phases before the first tile and after the last one.
struct FrameStorage {
  double means[2][kMaxDimension];
  double2 warp_sums[kWarpCount][kMomentChannelCount];
};

// A pitch of 4 modulo 32 avoids bank conflicts along both rows and columns.
__host__ __device__ constexpr int get_pitch(int column_count) { return column_count + 4; }

constexpr size_t get_shared_bytes(int row_count, int column_count) {
  return sizeof(TileVectors) + sizeof(float) * row_count * get_pitch(column_count);
}

// Minimizes an estimate of one step's time, in units of kGroupSize x kGroupSize entries.
inline Tiling choose_tiling(int64_t batch, int row_count, int column_count, int block_count,
                            int max_tile_size) {
  constexpr int kMaxRegionCount = 32;
  constexpr double kTileCost = 8, kPartialCost = 0.25;
  const auto split_axis = [&](int count, int max_region_count) {
    Axis axis = {count, int(round_up(count, kGroupSize))};
    axis.region_size = int(round_up(ceil_divide(count, max_region_count), kGroupSize));
    axis.region_count = int(ceil_divide(count, axis.region_size));
    const int64_t tile_count = ceil_divide(axis.region_size, max_tile_size);
    axis.tile_size = int(round_up(ceil_divide(axis.region_size, tile_count), kGroupSize));
    return axis;
  };
  const int region_limit = int(larger<int64_t>(block_count / batch, 1));
  Tiling best = {};
  double best_cost = kInfinity<double>;
  for (int row_regions = 1; row_regions <= smaller(region_limit, kMaxRegionCount); ++row_regions) {
    Axis rows = split_axis(row_count, row_regions);
    Axis columns = split_axis(column_count, region_limit / rows.region_count);
    rows.partial_count = columns.region_count, columns.partial_count = rows.region_count;
    const int64_t tile_count =
        ceil_divide(rows.region_size, rows.tile_size) * ceil_divide(columns.region_size, columns.tile_size);
    const double cost = double(rows.region_size) * columns.region_size / (kGroupSize * kGroupSize) +
                        tile_count * (kTileCost + kPartialCost * (rows.region_count + columns.region_count));
    if (cost < best_cost) best_cost = cost, best = {{rows, columns}, tile_count == 1 && batch <= block_count};
  }
  return best;
}

struct Layout {
  const float *embeddings[2], *values[2];
  const int64_t* landmarks;
  float* history;
  int64_t round_stride, history_stride;
  double scaled_mean_cost;  // the mean squared distance of the scaled points
  int batch, dimension, channel_counts[2];
  int output_step;  // of P; that of Q is the next one
  int step_count;
  // The tiling of all points, then that of output_step. They differ only with landmarks.
  Tiling tilings[2];
  PackedMatrix packed_values[2];
  double2* moments;  // (batch, 2, moment_part_count, dimension)
  int moment_part_count;
  int part_count;  // the blocks that share one problem in a pointwise phase

  __host__ __device__ int get_tiling_index(int step) const { return landmarks && step == output_step; }

  __host__ __device__ bool uses_all_rows() const { return !landmarks || output_step > 1; }

  __device__ __forceinline__ const Axis& get_axis(int step) const {
    return tilings[get_tiling_index(step)].axes[get_side(step)];
  }

  // The index into x of a row of tilings[1], or -1 for a landmark out of range.
  __device__ __forceinline__ int get_source_row(int problem, int row) const {
    if (!landmarks) return row;
    const int64_t landmark = landmarks[int64_t(problem) * tilings[1].axes[0].count + row];
    return uint64_t(landmark) < uint64_t(tilings[0].axes[0].count) ? int(landmark) : -1;
  }

  // A round of the history holds the Normalizers of step 0 (first round only), its column step and its row
  // step. Step 0 has no softmax: its Normalizers encode the initial potentials.
  __device__ __forceinline__ Normalizer* get_history(int problem, int step) const {
    const int64_t column_count = tilings[0].axes[1].count;
    const int64_t offset = step == 0 ? 0 : (step - 1) / 2 * round_stride + (2 + step % 2 * 2) * column_count;
    return reinterpret_cast<Normalizer*>(history + problem * history_stride + offset);
  }

  // A padding point has the potential -infinity and the weight 0.
  __device__ __forceinline__ Normalizer load_normalizer(int problem, int step, int point) const {
    return point < get_axis(step).count ? get_history(problem, step)[point] : Normalizer{kInfinity<float>, 0};
  }
};

// Fills every field except the workspace pointers, which allocate_workspace sets.
inline Layout create_layout(const SinkhornInputs<float>& inputs, float* history, const Context& context) {
  constexpr int kMaxMomentPartCount = 8;
  const int block_count = multiprocessor_count(context);
  const size_t shared_limit = shared_bytes_limit(context);
  int tile_size = kMaxTileSize;
  while (get_shared_bytes(tile_size, tile_size) > shared_limit) tile_size -= kGroupSize;
  const auto tile_rows = [&](int64_t row_count) {
    return choose_tiling(inputs.batch, int(row_count), int(inputs.y_count), block_count, tile_size);
  };
  Layout layout = {{inputs.x, inputs.y}, {inputs.x_values, inputs.y_values}, inputs.landmarks, history};
  layout.round_stride = 2 * (inputs.x_count + inputs.landmark_count) + 4 * inputs.y_count;
  layout.history_stride = inputs.rounds * layout.round_stride;
  layout.scaled_mean_cost = kLog2E<double> / (inputs.sigma * inputs.sigma);
  layout.batch = int(inputs.batch), layout.dimension = int(inputs.dimension);
  layout.channel_counts[0] = int(inputs.x_channels), layout.channel_counts[1] = int(inputs.y_channels);
  layout.output_step = int(2 * inputs.rounds - 1);
  layout.step_count = layout.output_step + (inputs.x_channels > 0);
  layout.tilings[0] = tile_rows(inputs.x_count);
  layout.tilings[1] = inputs.landmarks ? tile_rows(inputs.landmark_count) : layout.tilings[0];
  layout.part_count = larger(block_count / layout.batch, 1);
  const int moment_task_count = 2 * int(inputs.dimension / kMomentChannelCount + 1);
  layout.moment_part_count = larger(smaller(layout.part_count / moment_task_count, kMaxMomentPartCount), 1);
  return layout;
}

inline void allocate_workspace(Layout& layout, Arena& arena) {
  const int64_t batch = layout.batch;
  for (int side = 0; side < 2; ++side) {
    Axis &all = layout.tilings[0].axes[side], &last = layout.tilings[1].axes[side];
    const auto allocate_axis = [&](Axis& axis, const Axis* same_points) {
      axis.points = same_points ? same_points->points
                                : PackedMatrix::allocate(arena, batch, axis.padded_count, layout.dimension);
      axis.offsets = same_points ? same_points->offsets : arena.take<float>(batch * axis.padded_count);
      axis.partials = arena.take<float2>(batch * axis.partial_count * axis.padded_count);
    };
    if (side == 1 || layout.uses_all_rows()) allocate_axis(all, nullptr);
    if (layout.landmarks) {
      allocate_axis(last, side == 1 ? &all : nullptr);
    } else {
      last = all;
    }
    layout.packed_values[side] =
        PackedMatrix::allocate(arena, batch, last.padded_count, layout.channel_counts[side]);
  }
  layout.moments = arena.take<double2>(batch * 2 * layout.moment_part_count * layout.dimension);
}

inline LaunchShape get_launch_shape(const Layout& layout, const Context& context) {
  size_t shared_bytes = sizeof(FrameStorage);
  for (const Tiling& tiling : layout.tilings) {
    shared_bytes = larger(shared_bytes, get_shared_bytes(tiling.axes[0].tile_size, tiling.axes[1].tile_size));
  }
  return {dim3(multiprocessor_count(context)), kThreadCount, shared_bytes, true};
}

}  // namespace meshattn::cuda::fused_sinkhorn
