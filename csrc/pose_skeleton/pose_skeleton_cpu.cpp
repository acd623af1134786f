#include "pose_skeleton/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, PoseSkeleton)
