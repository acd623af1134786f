// A hash set with linear probing. A slot keeps the smallest entry that it meets, so thread order has no
// effect.
#pragma once

#include "core/portable_launch.h"
#include "voxel_filter/voxel_filter.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

using VoxelEntry = unsigned long long;  // the voxel's coordinates above the point's index
constexpr VoxelEntry kEmptyVoxelEntry = ~VoxelEntry(0);
constexpr int kPointIndexBits = 24, kVoxelAxisBits = 13;

MESHATTN_DEVICE void insert_voxel(int64_t cloud, int32_t index, VoxelFilter args, VoxelEntry* tables,
                                  int slot_bits) {
  const float* point = args.points + 3 * (cloud * args.size + index);
  args.is_first[cloud * args.size + index] = false;
  const float squared_range = fused(point[2], point[2], fused(point[1], point[1], point[0] * point[0]));
  if (!(squared_range < args.max_range * args.max_range)) return;
  VoxelEntry voxel = 0;
  MESHATTN_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    voxel = voxel << kVoxelAxisBits | VoxelEntry(int32_t((point[axis] + args.max_range) / args.voxel_size));
  }
  VoxelEntry entry = voxel << kPointIndexBits | VoxelEntry(index);
  for (int64_t slot = voxel * 0x9e3779b97f4a7c15ull >> (64 - slot_bits);;
       slot = (slot + 1) & ((1 << slot_bits) - 1)) {
    const VoxelEntry previous = atomic_min(tables + (cloud << slot_bits) + slot, entry);
    if (previous == kEmptyVoxelEntry || (previous ^ entry) >> kPointIndexBits == 0) return;
    entry = larger(previous, entry);
  }
}

MESHATTN_DEVICE void mark_first_point(int64_t cloud, int32_t slot, VoxelFilter args, const VoxelEntry* tables,
                                      int slot_bits) {
  const VoxelEntry entry = tables[(cloud << slot_bits) + slot];
  if (entry != kEmptyVoxelEntry)
    args.is_first[cloud * args.size + (entry & ((1 << kPointIndexBits) - 1))] = true;
}

static void run(const VoxelFilter& args, const Context& context) {
  int slot_bits = 1;
  while (1 << slot_bits < 2 * args.size) ++slot_bits;
  VoxelEntry* tables = context.scratch<VoxelEntry>(args.batch << slot_bits);
  fill_bytes(tables, 0xff, (args.batch << slot_bits) * sizeof(VoxelEntry), context);
  launch_elements<insert_voxel>(args.batch, args.size, context, args, tables, slot_bits);
  launch_elements<mark_first_point>(args.batch, 1 << slot_bits, context, args, tables, slot_bits);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
