#include "voxel_filter/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, VoxelFilter)
