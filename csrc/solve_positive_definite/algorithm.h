// Gauss-Jordan elimination, with a warp per row and one barrier per pivot.
#pragma once

#include "core/portable_launch.h"
#include "solve_positive_definite/solve_positive_definite.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

constexpr size_t kMaxSharedSystemBytes = 60 * 1024;

// A system that does not fit in shared memory is eliminated in `global_copies`.
template <bool is_shared>
MESHATTN_DEVICE void eliminate_system(int64_t item, ThreadGroup group, SolvePositiveDefinite args,
                                      double* global_copies) {
  const int32_t size = int32_t(args.size), side_count = int32_t(args.side_count), width = size + side_count;
  double* system =
      is_shared ? static_cast<double*>(group.shared_memory) : global_copies + item * size * width;
  for_each_index(group, size * width,
                 [&](int32_t entry) { system[entry] = args.systems[item * size * width + entry]; });
  for (int32_t pivot = 0; pivot < size; ++pivot) {
    const double* pivot_row = system + pivot * width;
    const double inverse = 1 / pivot_row[pivot];
    for (int32_t index = group.get_warp(); index < size; index += ThreadGroup::kWarpCount) {
      if (index == pivot) continue;
      double* row = system + index * width;
      const double factor = -row[pivot] * inverse;
      for (int32_t column = pivot + 1 + group.get_lane(); column < width; column += ThreadGroup::kLaneCount) {
        row[column] = multiply_add(factor, pivot_row[column], row[column]);
      }
    }
    group.synchronize();
  }
  for_each_index(group, size * side_count, [&](int32_t entry) {
    const double* row = system + entry / side_count * width;
    args.solutions[item * size * side_count + entry] =
        row[size + entry % side_count] / row[entry / side_count];
  });
}

static void run(const SolvePositiveDefinite& args, const Context& context) {
  const int64_t entry_count = args.size * (args.size + args.side_count);
  const size_t bytes = entry_count * sizeof(double);
  double* global_copies =
      bytes > kMaxSharedSystemBytes ? context.scratch<double>(args.batch * entry_count) : nullptr;
  if (global_copies)
    return launch_groups<eliminate_system<false>>(args.batch, 0, context, args, global_copies);
  launch_groups<eliminate_system<true>>(args.batch, bytes, context, args, global_copies);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
