// A warp per point, which reads the nearby cells of a hashed grid three times: for its frame's axes, for
// their signs, and for the histogram. Every sum is in fixed point, so the order in which atomics filled the
// cells and the histogram never shows.
#include "ball_query/slot_sort.cuh"
#include "shot/shot.h"
#include "shot/votes.h"

namespace meshattn::cuda {
namespace {

using namespace shot;

constexpr int kWarps = 4;

// Every cloud's finite points and their unit normals, sorted by slot.
template <class T>
struct SortedClouds {
  const T* given_normals;
  Triple<T>*points, *normals;  // (batch, size)

  __device__ void place(const SlotTables<T>& tables, int64_t cloud, int64_t row, int32_t position) const {
    const T* point = tables.points + row * 3;
    points[cloud * tables.size + position] = {point[0], point[1], point[2]};
    normals[cloud * tables.size + position] = unit_or_zero(given_normals + row * 3);
  }
};

// One finite point's neighbours. All lanes of a warp call everything here together.
template <class T>
class Neighbourhood {
 public:
  __device__ __forceinline__ Neighbourhood(const Shot<T>& args, const SlotTables<T>& tables,
                                           const SortedClouds<T>& sorted, int64_t cloud, const T* point)
      : reach_(args.radius),
        centre_{point[0], point[1], point[2]},
        points_(sorted.points + cloud * args.size),
        normals_(sorted.normals + cloud * args.size) {
    const CellBox box = tables.grid.box_around(point, 3);
    if (box.is_searchable()) {
      span_ = tables.span_of_lane(cloud, box);
    } else if (lane_id() == 0) {
      span_.size = tables.cloud_sizes[cloud];
    }
    // As many fraction bits as leave room for a term of 4 from every candidate.
    for (int32_t candidates = warp_sum(span_.size); candidates > 0; candidates /= 2) unit_ /= 2;
  }

  template <int count, class TermsOf>
  __device__ __forceinline__ Terms<T, count> sum(const TermsOf& terms_of) const {
    long long sums[count] = {};
    for_each([&](const Neighbour<T>& neighbour) {
      const Terms<T, count> terms = terms_of(neighbour);
#pragma unroll
      for (int term = 0; term < count; ++term) sums[term] += fixed(terms.values[term]);
    });
    Terms<T, count> totals;
#pragma unroll
    for (int term = 0; term < count; ++term) totals.values[term] = floating(warp_sum(sums[term]));
    return totals;
  }

  // `histogram` is the warp's own shared memory.
  __device__ __forceinline__ void describe(const Frame<T>& frame, unsigned long long* histogram,
                                           T* descriptor) const {
    for (int channel = lane_id(); channel < kShotChannels; channel += kWarpSize) histogram[channel] = 0;
    __syncwarp();
    for_each([&](const Neighbour<T>& neighbour) {
      const Votes<T> votes = votes_of(neighbour, frame);
#pragma unroll
      for (int vote = 0; vote < kVotes; ++vote) {
        const unsigned long long weight = fixed(votes.weights[vote]);
        if (weight) atomicAdd(histogram + int(votes.channels[vote]), weight);
      }
    });
    __syncwarp();
    T squares = 0;
    for (int channel = lane_id(); channel < kShotChannels; channel += kWarpSize)
      squares += floating(histogram[channel]) * floating(histogram[channel]);
    const T scale = 1 / square_root(warp_sum(squares));
    for (int channel = lane_id(); channel < kShotChannels; channel += kWarpSize)
      descriptor[channel] = floating(histogram[channel]) * scale;
  }

 private:
  __device__ __forceinline__ long long fixed(T value) const { return (long long)(value * unit_); }
  __device__ __forceinline__ T floating(long long value) const { return T(value) * (1 / unit_); }

  // Each neighbour is visited by one lane.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for_each_span(span_, [&](int32_t begin, int32_t end) {
      for (int32_t place = begin + lane_id(); place < end; place += kWarpSize) {
        const Triple<T> point = points_[place];
        const T offset[3] = {point.x - centre_.x, point.y - centre_.y, point.z - centre_.z};
        if (reach_.contains(sum_of_squares<3>(3, [&](int64_t axis) { return offset[axis]; })))
          visit({Triple<T>{offset[0], offset[1], offset[2]}.times(reach_.radii_per_unit), normals_[place]});
      }
    });
  }

  const Reach<T> reach_;
  const Triple<T> centre_;
  const Triple<T>*points_, *normals_;
  Span span_;  // of the cell that this lane looked up
  T unit_ = T(0x1p60);
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize, 4)
    describe_points(Shot<T> args, SlotTables<T> tables, SortedClouds<T> sorted) {
  MESHATTN_SHARED(unsigned long long, histograms, kWarps* kShotChannels);
  const int64_t row = global_thread_id() / kWarpSize, cloud = row / args.size;
  if (cloud >= args.batch) return;
  const T* point = args.points + row * 3;
  T* descriptor = args.descriptors + row * kShotChannels;
  if (is_finite_point(point, 3)) {
    const Neighbourhood<T> neighbourhood(args, tables, sorted, cloud, point);
    Frame<T> frame;
    if (find_frame<T>(neighbourhood, frame))
      return neighbourhood.describe(frame, histograms + warp_id() * kShotChannels, descriptor);
  }
  for (int channel = lane_id(); channel < kShotChannels; channel += kWarpSize) descriptor[channel] = 0;
}

template <class T>
void run(const Shot<T>& args, const Context& context) {
  BallQuery<T> ball = {};
  ball.size = args.size, ball.radius = args.radius;
  HashGrid<T> grid = HashGrid<T>::around(ball);
  grid.cells_per_unit *= T(1.9);  // 27 cells just wider than the radius hold fewer strangers than 8 wide ones
  const int64_t rows = args.batch * args.size;
  SlotTables<T> tables{grid, args.points, nullptr, args.batch, args.size, 3};
  const SortedClouds<T> sorted = in_scratch(context, [&](Arena& arena) {
    tables.allocate(arena);
    return SortedClouds<T>{args.normals, arena.take<Triple<T>>(rows), arena.take<Triple<T>>(rows)};
  });
  sort_into_slots(tables, sorted, context);
  launch(describe_points<T>, {dim3(ceil_divide(rows, kWarps)), kWarps * kWarpSize}, context, args, tables,
         sorted);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, Shot)
