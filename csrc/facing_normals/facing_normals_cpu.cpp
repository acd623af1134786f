#include "facing_normals/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, FacingNormals)
