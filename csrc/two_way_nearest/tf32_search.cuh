// Decides among the points that the sweep could not rule out, with the distance of cloud/points.h.
#pragma once

#include "two_way_nearest/tf32_plan.cuh"

namespace meshattn::cuda::tf32_screen {

constexpr int kSearchWarpCount = 4, kDifferenceBufferSize = kWarpSize * (kWarpSize + 1);

// One warp's search for one query. Candidates are queued one per lane, and evaluated 32 at a time.
class ExactSearch {
 public:
  __device__ ExactSearch(const float* query, const float* points, int dimensions, float* differences)
      : query_(query), points_(points), differences_(differences), dimensions_(dimensions) {}

  // Queues get_index(item) for each item below `item_count`.
  template <class GetIndex>
  __device__ __forceinline__ void add_candidates(int item_count, GetIndex get_index) {
    for (int item = 0; item < item_count;) {
      if (queued_count_ == kWarpSize) evaluate_queue();
      const int added_count = smaller(item_count - item, kWarpSize - queued_count_);
      const int offset = lane_id() - queued_count_;
      if (offset >= 0 && offset < added_count) candidate_ = get_index(item + offset);
      item += added_count, queued_count_ += added_count;
    }
  }

  // `has_neighbor` says that some distance is known to be finite, so that a sole candidate needs no test.
  __device__ __forceinline__ int32_t find_nearest(bool has_neighbor) {
    if (has_neighbor && queued_count_ == 1 && !has_evaluated_) return __shfl_sync(kAllLanes, candidate_, 0);
    evaluate_queue();
    const float smallest = warp_min(best_distance_);
    return warp_min(best_distance_ == smallest ? best_index_ : INT32_MAX);
  }

 private:
  // A distance is a serial sum, so one lane computes it. The whole warp first loads the differences into
  // shared memory, coalesced, in 32 segments of 32 dimensions that are divided among the candidates.
  __device__ __forceinline__ void evaluate_queue() {
    int segment_shift = 0;
    while (queued_count_ << (segment_shift + 1) <= kWarpSize && kWarpSize << segment_shift < dimensions_)
      ++segment_shift;
    const int chunk_size = kWarpSize << segment_shift, pitch = chunk_size + 1;
    const int segment_count = queued_count_ << segment_shift;
    float distance = 0;
    for (int first_axis = 0; first_axis < dimensions_; first_axis += chunk_size) {
      constexpr int kLoadsInFlight = 8;
      for (int first_segment = 0; first_segment < segment_count; first_segment += kLoadsInFlight) {
        float values[kLoadsInFlight];
        int addresses[kLoadsInFlight];
#pragma unroll
        for (int load = 0; load < kLoadsInFlight; ++load) {
          const int segment = smaller(first_segment + load, segment_count - 1),
                    owner = segment >> segment_shift;
          const int offset = (segment - (owner << segment_shift)) * kWarpSize + lane_id();
          const int axis = smaller(first_axis + offset, dimensions_ - 1);
          const int64_t index = __shfl_sync(kAllLanes, candidate_, owner);
          values[load] = points_[index * dimensions_ + axis] - query_[axis];
          addresses[load] = owner * pitch + offset;
        }
#pragma unroll
        for (int load = 0; load < kLoadsInFlight; ++load) differences_[addresses[load]] = values[load];
      }
      __syncwarp();
      if (lane_id() < queued_count_) {
        const float* const differences = differences_ + lane_id() * pitch;
        const int axis_count = smaller(chunk_size, dimensions_ - first_axis);
#pragma unroll 8
        for (int axis = 0; axis < axis_count; ++axis)
          distance = fused(differences[axis], differences[axis], distance);
      }
      __syncwarp();
    }
    const bool is_better =
        distance < best_distance_ || (distance == best_distance_ && candidate_ < best_index_);
    if (lane_id() < queued_count_ && is_better) best_distance_ = distance, best_index_ = candidate_;
    queued_count_ = 0, has_evaluated_ = true;
  }

  const float *query_, *points_;
  float* differences_;
  int dimensions_, queued_count_ = 0;
  bool has_evaluated_ = false;
  int32_t candidate_ = 0, best_index_ = -1;
  float best_distance_ = kInfinity<float>;
};

__device__ __forceinline__ bool has_non_finite_coordinate(const float* point, int dimensions) {
  bool is_finite = true;
  for (int axis = lane_id(); axis < dimensions; axis += kWarpSize) is_finite &= fabsf(point[axis]) <= FLT_MAX;
  return __any_sync(kAllLanes, !is_finite);
}

// For one pair of clouds.
MESHATTN_INLINE uint32_t count_search_blocks(const Plan& plan) {
  return (uint32_t(plan.rows.point_count) + plan.columns.point_count + kSearchWarpCount - 1) /
         kSearchWarpCount;
}

// A warp per query, the rows first.
__global__ void __launch_bounds__(kSearchWarpCount* kWarpSize, 4) search_candidates(Plan plan) {
  MESHATTN_SHARED(float, differences, kSearchWarpCount* kDifferenceBufferSize);
  const uint32_t blocks_per_cloud = count_search_blocks(plan);
  const int64_t cloud = blockIdx.x / blocks_per_cloud;
  const uint32_t warp = blockIdx.x % blocks_per_cloud * kSearchWarpCount + warp_id();
  const bool is_rows = warp < uint32_t(plan.rows.point_count);
  const TiledClouds queries = is_rows ? plan.rows : plan.columns, points = is_rows ? plan.columns : plan.rows;
  const int32_t index = is_rows ? warp : warp - plan.rows.point_count;
  if (index >= queries.point_count) return;
  const int64_t flat_index = cloud * queries.point_count + index;
  const int64_t offset =
      queries.get_slot_offset(cloud, index % queries.tile_count, index / queries.tile_count);
  const float* const query = queries.points + flat_index * plan.dimensions;

  const auto load_candidates = [&](int group) {
    return group < points.group_count ? queries.candidates[offset * points.group_count + group]
                                      : GroupCandidates{INT32_MAX, 0};
  };
  const GroupCandidates low_group = load_candidates(lane_id()),
                        high_group = load_candidates(kWarpSize + lane_id());
  const float norm = queries.norms[offset];
  const int32_t smallest_key = warp_min(smaller(low_group.smallest_key, high_group.smallest_key));
  const int32_t limit = compute_key_limit(smallest_key, norm, plan.dimensions);
  const bool is_bounded = limit != INT32_MAX;
  if (!is_bounded && has_non_finite_coordinate(query, plan.dimensions)) {
    if (lane_id() == 0) queries.nearest[flat_index] = -1;
    return;
  }

  ExactSearch search(query, points.points + cloud * points.point_count * plan.dimensions, plan.dimensions,
                     differences + warp_id() * kDifferenceBufferSize);
  const int part_size = is_rows ? kColumnPartSize : kRowPartSize;
  for (int first_group = 0; first_group < points.group_count; first_group += kWarpSize) {
    const GroupCandidates own = first_group == 0 ? low_group : high_group;
    const bool is_selected = first_group + lane_id() < points.group_count && own.smallest_key <= limit;
    for (unsigned votes = __ballot_sync(kAllLanes, is_selected); votes; votes &= votes - 1) {
      const int lane = __ffs(votes) - 1, group = first_group + lane;
      const int best_position = __shfl_sync(kAllLanes, own.smallest_key, lane) & kKeyIndexMask;
      const uint32_t part_mask = __shfl_sync(kAllLanes, own.part_mask, lane);
      const int tile_count = (points.tile_count - 1 - group) / points.group_count + 1;
      // Bit 0 stands for the best position, unless its part is searched anyway.
      uint32_t ranges = part_mask << 1 | (~part_mask >> best_position / part_size & 1);
      for (; ranges; ranges &= ranges - 1) {
        const int part = __ffs(ranges) - 2, first_position = part < 0 ? best_position : part * part_size;
        search.add_candidates(tile_count * (part < 0 ? 1 : part_size), [&](int item) {
          const int tile = group + item % tile_count * points.group_count,
                    position = first_position + item / tile_count;
          const int slot = is_rows ? get_column_slot(position / kColumnPartSize, position % kColumnPartSize)
                                   : get_row_slot(position / kRowPartSize, position % kRowPartSize);
          return smaller(points.get_point_index(tile, slot), points.point_count - 1);
        });
      }
    }
  }
  const int32_t nearest = search.find_nearest(is_bounded);
  if (lane_id() == 0) queries.nearest[flat_index] = nearest;
}

}  // namespace meshattn::cuda::tf32_screen
