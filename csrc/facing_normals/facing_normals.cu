#include "facing_normals/algorithm.h"

MESHATTN_EXPORT(cuda, FacingNormals)
