// Compacts the eligible indices, then reads them through a hashed permutation.
#pragma once

#include "core/portable_launch.h"
#include "sample_points/sample_points.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

// A bijection on [0, size): a hash that is invertible on the next power of two, applied until it is in range.
MESHATTN_DEVICE uint32_t permute_index(uint32_t index, uint32_t size, int bit_count) {
  const uint32_t mask = (1u << bit_count) - 1;
  do {
    MESHATTN_UNROLL
    for (int round = 0; round < 3; ++round) {
      index = (index * 0x2c9277b5u + 0x3c6ef35fu) & mask;
      index ^= index >> (bit_count + 1) / 2;
    }
  } while (index >= size);
  return index;
}

MESHATTN_DEVICE void mark_eligible_point(int64_t cloud, int32_t index, SamplePoints args, bool* is_eligible) {
  const int64_t row = cloud * args.size + index;
  const float* point = args.points + 3 * row;
  const float* bounds = args.bounds ? args.bounds + 6 * cloud : nullptr;
  // Depth is tested first, since it alone rules out most of a room.
  const auto is_inside = [&](int axis) {
    return point[axis] > bounds[axis] && point[axis] < bounds[3 + axis];
  };
  if ((args.mask && !args.mask[row]) || (bounds && !(is_inside(2) && is_inside(0) && is_inside(1)))) {
    is_eligible[row] = false;
    return;
  }
  const float norm = fabsf(point[0]) + fabsf(point[1]) + fabsf(point[2]);
  is_eligible[row] = (norm > 0) & (norm < kInfinity<float>);
}

struct EligiblePoints {
  int32_t count, bit_count;
};

MESHATTN_DEVICE void compact_eligible_points(int64_t cloud, ThreadGroup group, SamplePoints args,
                                             const bool* is_eligible, int32_t* rows,
                                             EligiblePoints* eligible) {
  const int32_t count =
      group.compact_indices(int32_t(args.size), rows + cloud * args.size,
                            [&](int32_t index) { return is_eligible[cloud * args.size + index]; });
  for_each_index(group, 1, [&](int32_t) {
    int32_t bit_count = 1;
    while (1 << bit_count < count) ++bit_count;
    eligible[cloud] = {count, bit_count};
    args.lengths[cloud] = smaller<int64_t>(count, args.count);
  });
}

MESHATTN_DEVICE void write_sample(int64_t cloud, int32_t position, SamplePoints args, const int32_t* rows,
                                  const EligiblePoints* eligible) {
  const auto [count, bit_count] = eligible[cloud];
  const bool is_padding = count == 0 || (position >= count && !args.repeat);
  const int64_t first = cloud * args.size, output = cloud * args.count + position;
  const int32_t index =
      is_padding
          ? 0
          : rows[first + permute_index(position < count ? position : position % count, count, bit_count)];
  args.indices[output] = index;
  MESHATTN_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    args.samples[3 * output + axis] = is_padding ? NAN : args.points[3 * (first + index) + axis];
  }
}

static void run(const SamplePoints& args, const Context& context) {
  bool* is_eligible = context.scratch<bool>(args.batch * args.size);
  int32_t* rows = context.scratch<int32_t>(args.batch * args.size);
  EligiblePoints* eligible = context.scratch<EligiblePoints>(args.batch);
  launch_elements<mark_eligible_point>(args.batch, args.size, context, args, is_eligible);
  launch_groups<compact_eligible_points>(args.batch, 0, context, args, is_eligible, rows, eligible);
  launch_elements<write_sample>(args.batch, args.count, context, args, rows, eligible);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
