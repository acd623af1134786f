// Scores all pairs on tensor cores, and keeps each point's candidates in each group of the other cloud.
#pragma once

#include "core/async_copy.cuh"
#include "core/tensor_core.cuh"
#include "two_way_nearest/screening.h"
#include "two_way_nearest/tf32_plan.cuh"

namespace meshattn::cuda::tf32_screen {

constexpr int kPackWarpCount = 8;

// A block centers and rounds 16 points, and writes their fragments and norms. The rows' blocks come first.
__global__ void __launch_bounds__(kPackWarpCount* kWarpSize) pack_fragments(Plan plan) {
  MESHATTN_SHARED(float, partial_norms, kPackWarpCount* kFragmentPoints);
  const int64_t row_tile_count = plan.batch * plan.rows.tile_count;
  const bool is_rows = blockIdx.x / kFragmentsPerStep < row_tile_count;
  const TiledClouds clouds = is_rows ? plan.rows : plan.columns;
  const uint32_t flat_tile = blockIdx.x / kFragmentsPerStep - (is_rows ? 0 : uint32_t(row_tile_count));
  const int64_t cloud = flat_tile / clouds.tile_count;
  const int tile = flat_tile % clouds.tile_count, fragment = blockIdx.x % kFragmentsPerStep;
  const int first_slot = fragment * kFragmentPoints;

  const float* const center = plan.centers + cloud * plan.dimensions;
  const float* points[2];
  for (int half = 0; half < 2; ++half) {
    const int32_t index = clouds.get_point_index(tile, first_slot + half * 8 + lane_id() / 4);
    points[half] = clouds.points +
                   (cloud * clouds.point_count + smaller(index, clouds.point_count - 1)) * plan.dimensions;
  }
  float4* const destination =
      clouds.fragments + int64_t(flat_tile) * plan.step_count * kStepSize + fragment * kWarpSize + lane_id();
  float norms[2] = {};
#pragma unroll 4
  for (int step = warp_id(); step < plan.step_count; step += kPackWarpCount) {
    float values[2][2];
#pragma unroll
    for (int entry = 0; entry < 4; ++entry) {
      const int half = entry / 2, axis = step * kStepDimensions + entry % 2 * 4 + lane_id() % 4;
      const int clamped_axis = smaller(axis, plan.dimensions - 1);
      const float centered = points[half][clamped_axis] - center[clamped_axis];
      // Rounding need not preserve a NaN, so the second term carries it into the norm.
      const float value = axis < plan.dimensions ? round_to_tf32(centered) : 0;
      norms[half] = multiply_add(value, value, norms[half]) + (centered - centered);
      values[half][entry % 2] = value;
    }
    // One left operand for the rows, and two right operands for the columns.
    destination[step * kStepSize] = is_rows ? float4{values[0][0], values[1][0], values[0][1], values[1][1]}
                                            : float4{values[0][0], values[0][1], values[1][0], values[1][1]};
  }

  for (int half = 0; half < 2; ++half) {
    const float norm = warp_sum<4>(norms[half]);
    if (lane_id() % 4 == 0) partial_norms[warp_id() * kFragmentPoints + half * 8 + lane_id() / 4] = norm;
  }
  __syncthreads();
  if (threadIdx.x < kFragmentPoints) {
    float norm = 0;
    for (int warp = 0; warp < kPackWarpCount; ++warp)
      norm += partial_norms[warp * kFragmentPoints + threadIdx.x];
    const int slot = first_slot + threadIdx.x;
    const bool is_usable = norm < kMaxNorm && clouds.get_point_index(tile, slot) < clouds.point_count;
    clouds.norms[clouds.get_slot_offset(cloud, tile, slot)] = is_usable ? norm : kInfinity<float>;
  }
}

// Each of four warps holds a 64 x 64 quarter of a tile's products.
constexpr int kSweepThreadCount = kTileSize, kWarpTileSize = kTileSize / 2;
constexpr int kWarpFragmentCount = kWarpTileSize / kFragmentPoints;
constexpr int kStageCount = 3, kOperandStageSize = kStepsPerStage * kStepSize,
              kStageSize = 2 * kOperandStageSize;

using WarpProducts = float[kWarpFragmentCount][2 * kWarpFragmentCount][4];

constexpr int kRowPartCount = kTileSize / kRowPartSize, kColumnPartCount = kTileSize / kColumnPartSize;
constexpr int kPartPitch = kTileSize + 4;  // spreads a warp's stores over the banks

struct alignas(8) TwoSmallestKeys {
  int32_t first, second;

  __device__ __forceinline__ void insert_key(int32_t key) {
    second = smaller(second, larger(first, key));
    first = smaller(first, key);
  }
};

__device__ __forceinline__ void multiply_tiles(WarpProducts& products, const float4* rows,
                                               const float4* columns, int step_count, float4* stages) {
  const int stage_count = step_count / kStepsPerStage;
  AsyncCopyQueue queue;
  rows += threadIdx.x, columns += threadIdx.x;
  const auto prefetch_stage = [&](int stage) {
    if (stage < stage_count) {
      float4* const buffer = stages + stage % kStageCount * kStageSize + threadIdx.x;
#pragma unroll
      for (int offset = 0; offset < kOperandStageSize; offset += kSweepThreadCount) {
        queue.enqueue_copy(buffer + offset, rows + offset);
        queue.enqueue_copy(buffer + kOperandStageSize + offset, columns + offset);
      }
      rows += kOperandStageSize, columns += kOperandStageSize;
    }
    queue.commit_batch();
  };

  for (int stage = 0; stage < kStageCount - 1; ++stage) prefetch_stage(stage);
  for (int stage = 0; stage < stage_count; ++stage) {
    queue.wait_for_batches<kStageCount - 2>();
    __syncthreads();
    prefetch_stage(stage + kStageCount - 1);
    const float4* const buffer = stages + stage % kStageCount * kStageSize + lane_id();
    const float4* const warp_rows = buffer + warp_id() / 2 * kWarpFragmentCount * kWarpSize;
    const float4* const warp_columns =
        buffer + kOperandStageSize + warp_id() % 2 * kWarpFragmentCount * kWarpSize;
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
      float4 left[kWarpFragmentCount], right[kWarpFragmentCount];
#pragma unroll
      for (int fragment = 0; fragment < kWarpFragmentCount; ++fragment) {
        left[fragment] = warp_rows[step * kStepSize + fragment * kWarpSize];
        right[fragment] = warp_columns[step * kStepSize + fragment * kWarpSize];
      }
#pragma unroll
      for (int row = 0; row < kWarpFragmentCount; ++row) {
        const float a[4] = {left[row].x, left[row].y, left[row].z, left[row].w};
#pragma unroll
        for (int column = 0; column < kWarpFragmentCount; ++column) {
          const float b0[2] = {right[column].x, right[column].y}, b1[2] = {right[column].z, right[column].w};
          add_tf32_product(products[row][2 * column], a, b0);
          add_tf32_product(products[row][2 * column + 1], a, b1);
        }
      }
    }
  }
}

// Writes the two smallest keys of each of this thread's rows and columns to (the other side's part, slot)
// arrays. The index in these keys is row offset * kColumnPartSize + column offset.
__device__ __forceinline__ void reduce_thread_scores(const WarpProducts& products, const float* row_norms,
                                                     const float* column_norms, TwoSmallestKeys* row_keys,
                                                     TwoSmallestKeys* column_keys) {
  const int row_part = warp_id() / 2 * 8 + lane_id() / 4, column_part = warp_id() % 2 * 4 + lane_id() % 4;
  float norms[kRowPartSize];
  TwoSmallestKeys keys_by_row[kRowPartSize];
#pragma unroll
  for (int row = 0; row < kRowPartSize; ++row) {
    norms[row] = row_norms[get_row_slot(row_part, row)];
    keys_by_row[row] = {INT32_MAX, INT32_MAX};
  }
#pragma unroll
  for (int column = 0; column < kColumnPartSize; ++column) {
    const float column_norm = column_norms[get_column_slot(column_part, column)];
    TwoSmallestKeys keys = {INT32_MAX, INT32_MAX};
#pragma unroll
    for (int row = 0; row < kRowPartSize; ++row) {
      const float product = products[row / 2][column / 2][row % 2 * 2 + column % 2];
      const int32_t bits = bit_cast<int32_t>(screening::score(norms[row], column_norm, product));
      const int32_t key = (bits & kKeyScoreMask) | (row * kColumnPartSize + column);
      keys_by_row[row].insert_key(key);
      keys.insert_key(key);
    }
    column_keys[row_part * kPartPitch + get_column_slot(column_part, column)] = keys;
  }
#pragma unroll
  for (int row = 0; row < kRowPartSize; ++row)
    row_keys[column_part * kPartPitch + get_row_slot(row_part, row)] = keys_by_row[row];
}

// Turns the keys of slot threadIdx.x into candidates, and merges those of the group's earlier tiles into
// them.
template <bool kIsRow>
__device__ __forceinline__ void update_candidates(GroupCandidates* destination,
                                                  const TwoSmallestKeys* part_keys, float norm,
                                                  int dimensions, bool is_first_tile) {
  constexpr int kPartSize = kIsRow ? kColumnPartSize : kRowPartSize, kPartCount = kTileSize / kPartSize;
  TwoSmallestKeys keys[kPartCount];
  int32_t smallest_key = INT32_MAX;
  int best_part = 0;
#pragma unroll
  for (int part = 0; part < kPartCount; ++part) {
    keys[part] = part_keys[part * kPartPitch + threadIdx.x];
    if (keys[part].first < smallest_key) smallest_key = keys[part].first, best_part = part;
  }
  const int index = smallest_key & kKeyIndexMask;
  const int offset = kIsRow ? index % kColumnPartSize : index / kColumnPartSize;
  smallest_key = (smallest_key & kKeyScoreMask) | (best_part * kPartSize + offset);

  const GroupCandidates earlier = is_first_tile ? GroupCandidates{INT32_MAX, 0} : *destination;
  GroupCandidates merged = {smaller(smallest_key, earlier.smallest_key), 0};
  const int32_t limit = compute_key_limit(merged.smallest_key, norm, dimensions);
#pragma unroll
  for (int part = 0; part < kPartCount; ++part)
    merged.part_mask |= uint32_t((part == best_part ? keys[part].second : keys[part].first) <= limit) << part;
  if (earlier.smallest_key <= limit) merged.part_mask |= earlier.part_mask;
  const int32_t displaced_key = larger(smallest_key, earlier.smallest_key);
  if (displaced_key <= limit) merged.part_mask |= 1u << (displaced_key & kKeyIndexMask) / kPartSize;
  *destination = merged;
}

// A block scores one group of rows against one group of columns.
__global__ void __launch_bounds__(kSweepThreadCount, 2) sweep_tiles(Plan plan) {
  MESHATTN_SHARED(float4, stages, kStageCount * kStageSize);
  static_assert((kRowPartCount + kColumnPartCount) * kPartPitch * sizeof(TwoSmallestKeys) <=
                kStageCount * kStageSize * sizeof(float4));
  TwoSmallestKeys* const row_keys = reinterpret_cast<TwoSmallestKeys*>(stages);
  TwoSmallestKeys* const column_keys = row_keys + kColumnPartCount * kPartPitch;
  const TiledClouds &rows = plan.rows, &columns = plan.columns;
  const int64_t cloud = blockIdx.x / columns.group_count;
  const int column_group = blockIdx.x % columns.group_count, row_group = blockIdx.y;
  const int64_t tile_stride = int64_t(plan.step_count) * kStepSize;

  for (int row_tile = row_group; row_tile < rows.tile_count; row_tile += rows.group_count) {
    for (int column_tile = column_group; column_tile < columns.tile_count;
         column_tile += columns.group_count) {
      const int64_t first_row = rows.get_slot_offset(cloud, row_tile, 0);
      const int64_t first_column = columns.get_slot_offset(cloud, column_tile, 0);
      WarpProducts products = {};
      multiply_tiles(products, rows.fragments + (cloud * rows.tile_count + row_tile) * tile_stride,
                     columns.fragments + (cloud * columns.tile_count + column_tile) * tile_stride,
                     plan.step_count, stages);
      __syncthreads();
      reduce_thread_scores(products, rows.norms + first_row, columns.norms + first_column, row_keys,
                           column_keys);
      const int64_t row = first_row + threadIdx.x, column = first_column + threadIdx.x;
      const float row_norm = rows.norms[row], column_norm = columns.norms[column];
      __syncthreads();
      update_candidates<true>(rows.candidates + row * columns.group_count + column_group, row_keys, row_norm,
                              plan.dimensions, column_tile == column_group);
      update_candidates<false>(columns.candidates + column * rows.group_count + row_group, column_keys,
                               column_norm, plan.dimensions, row_tile == row_group);
      __syncthreads();
    }
  }
}

}  // namespace meshattn::cuda::tf32_screen
