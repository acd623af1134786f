// How one warp finds one query's neighbours. All lanes call everything here together.
#pragma once

#include "ball_query/hash_grid.h"
#include "cloud/held_point.cuh"
#include "core/warp.cuh"

namespace meshattn::cuda {

template <class T>
struct Query {
  const T* centre;
  int64_t* indices;
  int64_t dimensions, count;
  T squared_radius;
  bool is_valid;

  __device__ void pad_from(int32_t found) const {
    for (int64_t position = found + lane_id(); position < count; position += kWarpSize)
      indices[position] = -1;
  }
};

template <class T, int fixed_dimensions>
class Ball {
 public:
  explicit __device__ Ball(const Query<T>& query) : query_(query), centre_(query.centre) {}

  __device__ bool contains(const T* point, int64_t stride) const {
    const auto difference = [&](int64_t axis) { return point[axis * stride] - centre_[axis]; };
    return sum_of_squares<fixed_dimensions>(query_.dimensions, difference) < query_.squared_radius;
  }

 private:
  const Query<T>& query_;
  const HeldPoint<T, fixed_dimensions> centre_;
};

__device__ __forceinline__ int votes_before_lane(unsigned votes) {
  return __popc(votes & ((1u << lane_id()) - 1));
}

// Writes the query's neighbours among the first `length` points, and returns their number.
template <int fixed_dimensions, class T>
__device__ __forceinline__ int32_t scan(const Query<T>& query, const T* points, int32_t length) {
  constexpr int kInFlight = 4;  // loads that overlap between two checks for a full query
  const Ball<T, fixed_dimensions> ball(query);
  const int64_t dimensions = fixed_dimensions ? fixed_dimensions : query.dimensions;
  const int32_t wanted = int32_t(smaller<int64_t>(query.count, length));
  int32_t found = 0;
  for (int32_t first = 0; first < length && found < wanted; first += kInFlight * kWarpSize) {
    bool inside[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const int32_t index = first + step * kWarpSize + lane_id();
      inside[step] = ball.contains(points + smaller(index, length - 1) * dimensions, 1) && index < length;
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const unsigned votes = __ballot_sync(kAllLanes, inside[step]);
      const int32_t position = found + votes_before_lane(votes);
      if (inside[step] && position < wanted) query.indices[position] = first + step * kWarpSize + lane_id();
      found += __popc(votes);
    }
  }
  return smaller(found, wanted);
}

// Keeps the `count` lowest of the indices offered, in a shared-memory buffer that is sorted and cut back
// whenever it fills. `capacity` is a power of two, at least a warp larger than `count`.
class LowestIndices {
 public:
  __device__ LowestIndices(int32_t* buffer, int capacity, int count)
      : buffer_(buffer), capacity_(capacity), count_(count) {}

  __device__ __forceinline__ void offer(int32_t index, bool is_neighbour) {
    const bool is_kept = is_neighbour && index < worst_;
    const unsigned votes = __ballot_sync(kAllLanes, is_kept);
    if (is_kept) buffer_[held_ + votes_before_lane(votes)] = index;
    held_ += __popc(votes);
    if (held_ + kWarpSize > capacity_) {
      sort_and_cut();
      worst_ = buffer_[count_ - 1];
    }
  }

  // Returns how many it wrote.
  __device__ __forceinline__ int32_t write(int64_t* indices) {
    sort_and_cut();
    for (int position = lane_id(); position < held_; position += kWarpSize)
      indices[position] = buffer_[position];
    return held_;
  }

 private:
  // A bitonic network whose exchanges all put the lower value first, so the missing tail needs no padding.
  __device__ __forceinline__ void sort_and_cut() {
    __syncwarp();
    for (int run = 1; run < held_; run *= 2) {
      for (int gap = run; gap > 0; gap /= 2) {
        for (int pair = lane_id();; pair += kWarpSize) {
          const int low = 2 * pair - (pair & (gap - 1)), high = low ^ (gap == run ? 2 * run - 1 : gap);
          if (low >= held_) break;
          if (high >= held_) continue;
          const int32_t a = buffer_[low], b = buffer_[high];
          buffer_[low] = smaller(a, b), buffer_[high] = larger(a, b);
        }
        __syncwarp();
      }
    }
    held_ = smaller(held_, count_);
  }

  int32_t* buffer_;
  int capacity_, count_, held_ = 0;
  int32_t worst_ = INT32_MAX;
};

}  // namespace meshattn::cuda
