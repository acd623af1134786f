// A query's nearest points so far, one in each lane of a warp. All lanes call everything here together.
#pragma once

#include "cloud/points.h"
#include "core/warp.cuh"
#include "knn/knn.h"

namespace meshattn::cuda {

template <class T>
struct Neighbor {
  T distance;
  int32_t index;

  __device__ __forceinline__ bool precedes(const Neighbor& other) const {
    return distance < other.distance || (distance == other.distance && index < other.index);
  }

  __device__ __forceinline__ Neighbor read_lane(int lane) const {
    return {__shfl_sync(kAllLanes, distance, lane), __shfl_sync(kAllLanes, index, lane)};
  }
};

// Keeps the first `count` points, at most 32, of those that come after `previous`. If points are offered
// `in_index_order`, a tie never displaces one, and so distances alone decide.
template <class T, bool in_index_order>
class NeighborList {
 public:
  __device__ NeighborList(Neighbor<T> previous, int count) : previous_(previous), count_(count) {}

  // Lane i has the i-th neighbor.
  __device__ Neighbor<T> get_neighbor() const { return own_; }

  __device__ __forceinline__ bool admits(Neighbor<T> point) const { return precedes(point, last_); }

  __device__ __forceinline__ void offer(Neighbor<T> point, bool is_valid) {
    bool is_pending = is_valid && previous_.precedes(point);
    while (const unsigned lanes = __ballot_sync(kAllLanes, is_pending && admits(point))) {
      const int source = __ffs(lanes) - 1;
      const Neighbor<T> added = point.read_lane(source), earlier = own_.read_lane(larger(lane_id() - 1, 0));
      if (precedes(added, own_)) own_ = lane_id() > 0 && precedes(added, earlier) ? earlier : added;
      last_.distance = __shfl_sync(kAllLanes, own_.distance, count_ - 1);
      if constexpr (!in_index_order) last_.index = __shfl_sync(kAllLanes, own_.index, count_ - 1);
      is_pending &= lane_id() != source;
    }
  }

 private:
  static __device__ __forceinline__ bool precedes(Neighbor<T> a, Neighbor<T> b) {
    return in_index_order ? a.distance < b.distance : a.precedes(b);
  }

  Neighbor<T> previous_, own_ = {kInfinity<T>, -1}, last_ = {kInfinity<T>, -1};
  int count_;
};

// Writes the results of the query in `row`, calling search(list) once for every 32 neighbors.
template <bool in_index_order, class T, class Search>
__device__ __forceinline__ void write_neighbors(const Knn<T>& args, int64_t row, const Search& search) {
  bool has_more =
      row % args.query_count < length_of(args.query_lengths, row / args.query_count, args.query_count);
  Neighbor<T> previous = {-1, -1};
  for (int64_t first = 0; first < args.count; first += kWarpSize) {
    const int count = int(smaller<int64_t>(args.count - first, kWarpSize));
    NeighborList<T, in_index_order> list(previous, count);
    if (has_more) search(list);
    const Neighbor<T> neighbor = list.get_neighbor();
    if (lane_id() < count) {
      args.squared_distances[row * args.count + first + lane_id()] = neighbor.distance;
      args.indices[row * args.count + first + lane_id()] = neighbor.index;
    }
    previous = neighbor.read_lane(count - 1);
    has_more = previous.index >= 0;
  }
}

}  // namespace meshattn::cuda
