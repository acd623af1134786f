// The memory layout and the error bound of the `tensor_cores` variant.
//
// Points are centered and rounded to TF32. A pair's score is |x|^2 + |y|^2 - 2 x.y of the rounded points,
// with one tensor-core product. As the norms are those of the rounded points too, rounding to TF32 only moves
// each point by 2^-11 of its norm, and is not amplified by the cancellation in the score.
#pragma once

#include "core/arena.h"
#include "core/warp.cuh"

namespace meshattn::cuda::tf32_screen {

constexpr int kTileSize = 128;  // points
constexpr int kMaxGroupCount = 2 * kWarpSize;
constexpr int kMaxDimensions = 40000;  // keeps `rate` in compute_key_limit below 1 / 64

// A fragment is 16 points by 8 dimensions, with a float4 per lane. A step is a tile's fragments for the same
// dimensions, and a stage is the steps that are copied to shared memory together.
constexpr int kFragmentPoints = 16, kStepDimensions = 8, kStepsPerStage = 2;
constexpr int kFragmentsPerStep = kTileSize / kFragmentPoints, kStepSize = kFragmentsPerStep * kWarpSize;

// A squared norm from here up is stored as infinity, so that no finite score can overflow.
constexpr float kMaxNorm = FLT_MAX / 8;

// A key is the bits of a score's magnitude, with the lowest seven replaced by an index. Keys order like
// scores, and those of infinity and NaN come last.
constexpr int32_t kKeyIndexMask = kTileSize - 1, kKeyScoreMask = INT32_MAX & ~kKeyIndexMask;

// One thread of the sweep scores 8 rows against 16 columns, which divides a tile's slots into 16 parts on the
// side of the rows and 8 parts on the side of the columns. A slot's position is part * part size + offset.
constexpr int kRowPartSize = 8, kColumnPartSize = 16;

__device__ __forceinline__ int get_row_slot(int part, int offset) {
  return part / 8 * (kTileSize / 2) + offset * 8 + part % 8;
}

__device__ __forceinline__ int get_column_slot(int part, int offset) {
  return part / 4 * (kTileSize / 2) + offset / 2 * 8 + part % 4 * 2 + offset % 2;
}

// The points of one group that may be a query's nearest: in each tile, one position and any number of parts.
struct alignas(8) GroupCandidates {
  int32_t smallest_key;  // its index is a position
  uint32_t part_mask;    // the parts that hold any other key within compute_key_limit(smallest_key)
};

// A batch of clouds. Points are assigned to tiles, and tiles to groups, round-robin: neighbors in space often
// have consecutive indices, and a second candidate in a group costs an exact search of its whole part.
struct TiledClouds {
  const float* points;
  int64_t* nearest;
  int32_t point_count, tile_count, group_count;
  float4* fragments;            // (batch, tile_count, step_count, kStepSize)
  float* norms;                 // (batch, tile_count, kTileSize), squared
  GroupCandidates* candidates;  // (batch, tile_count, kTileSize, the other cloud's group_count)

  TiledClouds(const float* points, int64_t* nearest, int64_t count)
      : points(points),
        nearest(nearest),
        point_count(int32_t(count)),
        tile_count(int32_t(ceil_divide(count, kTileSize))),
        group_count(int32_t(ceil_divide(tile_count, ceil_divide(tile_count, kMaxGroupCount)))) {}

  void allocate_scratch(Arena& arena, int64_t batch, int step_count, int other_group_count) {
    fragments = arena.take<float4>(batch * tile_count * step_count * kStepSize);
    norms = arena.take<float>(batch * tile_count * kTileSize);
    candidates = arena.take<GroupCandidates>(batch * tile_count * kTileSize * other_group_count);
  }

  // At least point_count for padding.
  __device__ __forceinline__ int32_t get_point_index(int tile, int slot) const {
    return slot * tile_count + tile;
  }

  __device__ __forceinline__ int64_t get_slot_offset(int64_t cloud, int tile, int slot) const {
    return (cloud * tile_count + tile) * kTileSize + slot;
  }
};

struct Plan {
  TiledClouds rows, columns;
  int64_t batch;
  int32_t dimensions, step_count;
  float* centers;  // (batch, dimensions)
};

// The largest key that a query's nearest point can have, given the query's squared norm n and its smallest
// key. It is INT32_MAX if either is too large for the bound to hold.
//
// Let D be the number of dimensions, e = 2^-23, h = 2^-11 and rate = (3 D + 32) e. For one point, let d be
// its true distance from the query, t the distance between the two rounded points, and m its squared norm.
//  1. Centering and rounding move a point by at most h times its norm, and sqrt(m) <= sqrt(n) + t. So
//     |d - t| <= h (2 sqrt(n) + t).
//  2. Products of TF32 values are exact. An instruction adds 8 of them to its accumulator, and is assumed to
//     err by at most 16 e times the sum of the magnitudes: truncating every term and partial sum to 24 bits
//     gives that. Then 2 x.y errs by 2 (D + 7) e (n + m), and the norms and the last two operations add
//     (D / 2 + 2) e (n + m). With m <= 1.25 n + 5 t^2, |score - t^2| <= slack + 5 rate t^2, where
//     slack = 2.25 rate n.
//  3. The float32 distance that decides the result is within rate d^2 of d^2.
//  4. A key's score is below the score's magnitude by at most 2^-16 of it.
// Steps 4, 2 and 1 bound d for the point with the smallest key, step 3 carries that bound to the nearest
// point, and steps 1 and 2 bound its score by growth (sqrt(smallest + slack) + 4 h sqrt(n))^2 + slack, where
//   growth = (1 + 2^-16) ((1 + h) / (1 - h))^2 (1 + rate) (1 + 5 rate) / ((1 - rate) (1 - 5 rate)).
// The constants below exceed these by enough for the second-order terms and for their own rounding.
__device__ __forceinline__ int32_t compute_key_limit(int32_t smallest_key, float norm, int dimensions) {
  // Below this, the smallest key's distance is finite, and less than that of any point beyond kMaxNorm.
  constexpr float kMaxSafeValue = kMaxNorm / 32;
  constexpr float kUnderflowAllowance = 2 * FLT_MIN / FLT_EPSILON;
  const float smallest = bit_cast<float>(smallest_key & kKeyScoreMask);
  if (!(norm < kMaxSafeValue && smallest < kMaxSafeValue)) return INT32_MAX;
  const float rate = float(3 * dimensions + 32) * FLT_EPSILON;
  const float slack = 2.25f * rate * (norm + kUnderflowAllowance);
  const float distance = sqrtf(smallest + slack) + 0x1p-9f * sqrtf(norm);
  const float growth = (1 + 0x1p-8f) * (1 + 16 * rate);
  return bit_cast<int32_t>(growth * distance * distance + slack) | kKeyIndexMask;
}

}  // namespace meshattn::cuda::tf32_screen
