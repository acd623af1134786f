#include "voxel_filter/algorithm.h"

MESHATTN_EXPORT(cuda, VoxelFilter)
