// One thread group per cloud runs the greedy loop. All arithmetic is on integers.
#pragma once

#include "core/portable_launch.h"
#include "group_clusters/group_clusters.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

constexpr float kFixedPointScale = 1024, kMaxCoordinate = 31;
constexpr int kRowBits = 15, kSummaryWidth = 10;
constexpr int32_t kNoKey = INT32_MAX;

struct GroupedPoint {
  int32_t position[3], label;
  bool is_covered;  // by a column of the current group
};

struct Cluster {
  int32_t size, sum_x, sum_z;
  int32_t joined_seed;  // the latest one, or -1
};

struct PointStatistics {
  int32_t size, sum[3], lower[3], negated_upper[3];
};

struct GroupingScratch {
  GroupedPoint* points;
  Cluster* clusters;
  int32_t* rows;
  int64_t* squared_ranges;  // of each output group's center; the largest value marks an unused group
};

MESHATTN_DEVICE int64_t square_sum(int64_t x, int64_t y, int64_t z) { return x * x + y * y + z * z; }

MESHATTN_DEVICE int64_t square_radius(float radius) {
  return square_sum(int32_t(radius * kFixedPointScale), 0, 0);
}

struct ClusterGrouping {
  const GroupClusters& args;
  const int64_t cloud;
  const ThreadGroup group;
  const GroupingScratch scratch;

  MESHATTN_DEVICE int32_t get_size() const { return int32_t(args.size); }
  MESHATTN_DEVICE GroupedPoint& get_point(int32_t row) const {
    return scratch.points[cloud * args.size + row];
  }
  MESHATTN_DEVICE Cluster& get_cluster(int32_t label) const {
    return scratch.clusters[cloud * args.size + label];
  }
  MESHATTN_DEVICE int32_t* get_rows() const { return scratch.rows + cloud * args.size; }
  MESHATTN_DEVICE PointStatistics& get_statistics() const {
    return *static_cast<PointStatistics*>(group.shared_memory);
  }

  MESHATTN_DEVICE void initialize() const {
    for_each_index(group, get_size(), [&](int32_t label) { get_cluster(label) = {0, 0, 0, -1}; });
    for_each_index(group, int32_t(args.group_count), [&](int32_t slot) {
      scratch.squared_ranges[cloud * args.group_count + slot] = INT64_MAX;
    });
    for_each_index(group, get_size(), [&](int32_t row) {
      const float* source = args.points + 3 * (cloud * args.size + row);
      const int64_t label = args.labels[cloud * args.size + row];
      GroupedPoint& point = get_point(row);
      point.label = -1;
      if (uint64_t(label) >= uint64_t(args.size)) return;
      for (int axis = 0; axis < 3; ++axis) {
        if (!(fabsf(source[axis]) < kMaxCoordinate)) return;
        point.position[axis] = int32_t(rintf(source[axis] * kFixedPointScale));
      }
      point.label = int32_t(label);
      Cluster& cluster = get_cluster(point.label);
      atomic_add(&cluster.size, 1);
      atomic_add(&cluster.sum_x, point.position[0]);
      atomic_add(&cluster.sum_z, point.position[2]);
    });
  }

  // Returns the index below `size` with the least key, or -1. Keys are in [0, 2^16), or kNoKey.
  template <class GetKey>
  MESHATTN_DEVICE int32_t find_minimum(int32_t size, GetKey get_key) const {
    int32_t* minimum = reinterpret_cast<int32_t*>(&get_statistics() + 1);
    for_each_index(group, 1, [&](int32_t) { *minimum = kNoKey; });
    for_each_index(group, size, [&](int32_t index) {
      if (const int32_t key = get_key(index); key != kNoKey) atomic_min(minimum, key << kRowBits | index);
    });
    const int32_t result = *minimum;
    group.synchronize();
    return result == kNoKey ? -1 : result & ((1 << kRowBits) - 1);
  }

  // Fills get_statistics() from those of the first `row_count` rows that satisfy `predicate`.
  template <class Predicate>
  MESHATTN_DEVICE void compute_statistics(int32_t row_count, Predicate predicate) const {
    PointStatistics& statistics = get_statistics();
    for_each_index(
        group, 1, [&](int32_t) { statistics = {0, {}, {kNoKey, kNoKey, kNoKey}, {kNoKey, kNoKey, kNoKey}}; });
    for_each_index(group, row_count, [&](int32_t index) {
      const GroupedPoint& point = get_point(get_rows()[index]);
      if (!predicate(point)) return;
      atomic_add(&statistics.size, 1);
      for (int axis = 0; axis < 3; ++axis) {
        atomic_add(statistics.sum + axis, point.position[axis]);
        atomic_min(statistics.lower + axis, point.position[axis]);
        atomic_min(statistics.negated_upper + axis, -point.position[axis]);
      }
    });
  }

  MESHATTN_DEVICE bool can_join(const Cluster& cluster, const Cluster& seed, bool is_merged) const {
    if (cluster.size < args.min_size) return true;
    return !is_merged && cluster.size + seed.size <= args.max_merged_size &&
           square_sum(cluster.sum_x / cluster.size - seed.sum_x / seed.size, 0,
                      cluster.sum_z / cluster.size - seed.sum_z / seed.size) <
               square_radius(args.stack_radius);
  }

  MESHATTN_DEVICE void merge_into_seed(int32_t seed) const {
    const int32_t row_count = group.compact_indices(
        get_size(), get_rows(), [&](int32_t row) { return get_point(row).label == seed; });
    compute_statistics(row_count, [](const GroupedPoint&) { return true; });
    const PointStatistics& box = get_statistics();
    const int32_t radius = int32_t(args.merge_radius * kFixedPointScale);
    for_each_index(group, get_size(), [&](int32_t row) {
      const GroupedPoint& point = get_point(row);
      if (point.label < 0) return;
      // Other threads store only `seed` here, which makes this point's search unnecessary.
      volatile int32_t& joined_seed = get_cluster(point.label).joined_seed;
      const int32_t previous_seed = joined_seed;
      if (previous_seed == seed) return;
      bool is_near = point.label == seed;
      if (!is_near && !can_join(get_cluster(point.label), get_cluster(seed), previous_seed >= 0)) return;
      const int32_t* position = point.position;
      for (int axis = 0; axis < 3; ++axis) {
        if (position[axis] < box.lower[axis] - radius || position[axis] > radius - box.negated_upper[axis])
          return;
      }
      for (int32_t index = 0; index < row_count && !is_near; ++index) {
        const int32_t* other = get_point(get_rows()[index]).position;
        is_near = square_sum(position[0] - other[0], position[1] - other[1], position[2] - other[2]) <
                  square_radius(args.merge_radius);
      }
      if (is_near) joined_seed = seed;
    });
  }

  // Replaces the farthest output group if the selected rows are numerous enough and nearer.
  template <class Predicate>
  MESHATTN_DEVICE void offer_group(int32_t row_count, Predicate predicate) const {
    compute_statistics(row_count, predicate);
    const PointStatistics& statistics = get_statistics();
    const int32_t size = statistics.size;
    int64_t* squared_ranges = scratch.squared_ranges + cloud * args.group_count;
    int32_t slot = 0;
    for (int32_t other = 1; other < args.group_count; ++other) {
      if (squared_ranges[other] > squared_ranges[slot]) slot = other;
    }
    const int32_t divisor = larger(size, 1);
    const int64_t squared_range =
        square_sum(statistics.sum[0] / divisor, statistics.sum[1] / divisor, statistics.sum[2] / divisor);
    const bool is_kept = size >= args.min_size && squared_range < squared_ranges[slot];
    group.synchronize();
    if (!is_kept) return;
    bool* members = args.members + (cloud * args.group_count + slot) * args.size;
    for_each_index(group, get_size(), [&](int32_t row) { members[row] = false; });
    for_each_index(group, row_count, [&](int32_t index) {
      members[get_rows()[index]] = predicate(get_point(get_rows()[index]));
    });
    for_each_index(group, 1, [&](int32_t) {
      float* summary = args.summaries + (cloud * args.group_count + slot) * kSummaryWidth;
      squared_ranges[slot] = squared_range;
      summary[0] = float(size);
      for (int axis = 0; axis < 3; ++axis) {
        summary[1 + axis] = float(statistics.sum[axis] / size) / kFixedPointScale;
        summary[4 + axis] = float(statistics.lower[axis]) / kFixedPointScale;
        summary[7 + axis] = float(-statistics.negated_upper[axis]) / kFixedPointScale;
      }
    });
  }

  MESHATTN_DEVICE void offer_columns(int32_t row_count) const {
    for_each_index(group, row_count, [&](int32_t index) { get_point(get_rows()[index]).is_covered = false; });
    for (int32_t column = 0; column < args.column_count; ++column) {
      const int32_t top = find_minimum(row_count, [&](int32_t index) {
        const GroupedPoint& point = get_point(get_rows()[index]);
        return point.is_covered ? kNoKey : point.position[1] + (1 << kRowBits);
      });
      if (top < 0) return;
      const int32_t* axis = get_point(get_rows()[top]).position;
      const auto is_inside = [&](const GroupedPoint& point) {
        return square_sum(point.position[0] - axis[0], 0, point.position[2] - axis[2]) <
               square_radius(args.column_radius);
      };
      offer_group(row_count, is_inside);
      for_each_index(group, row_count, [&](int32_t index) {
        GroupedPoint& point = get_point(get_rows()[index]);
        point.is_covered |= is_inside(point);
      });
    }
  }
};

MESHATTN_DEVICE void group_cloud_clusters(int64_t cloud, ThreadGroup group, GroupClusters args,
                                          GroupingScratch scratch) {
  const ClusterGrouping grouping{args, cloud, group, scratch};
  grouping.initialize();
  while (true) {
    const int32_t seed = grouping.find_minimum(grouping.get_size(), [&](int32_t label) {
      const Cluster& cluster = grouping.get_cluster(label);
      return cluster.joined_seed < 0 && 2 * cluster.size >= args.min_size ? grouping.get_size() - cluster.size
                                                                          : kNoKey;
    });
    if (seed < 0) return;
    grouping.merge_into_seed(seed);
    const int32_t row_count =
        group.compact_indices(grouping.get_size(), grouping.get_rows(), [&](int32_t row) {
          const int32_t label = grouping.get_point(row).label;
          return label >= 0 && grouping.get_cluster(label).joined_seed == seed;
        });
    if (row_count > args.split_size) {
      grouping.offer_columns(row_count);
    } else {
      grouping.offer_group(row_count, [](const GroupedPoint&) { return true; });
    }
  }
}

static void run(const GroupClusters& args, const Context& context) {
  const int64_t row_count = args.batch * args.size, slot_count = args.batch * args.group_count;
  const GroupingScratch scratch{context.scratch<GroupedPoint>(row_count), context.scratch<Cluster>(row_count),
                                context.scratch<int32_t>(row_count), context.scratch<int64_t>(slot_count)};
  fill_bytes(args.members, 0, slot_count * args.size, context);
  fill_bytes(args.summaries, 0, slot_count * kSummaryWidth * sizeof(float), context);
  launch_groups<group_cloud_clusters>(args.batch, sizeof(PointStatistics) + sizeof(int32_t), context, args,
                                      scratch);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
