#include "pose_skeleton/algorithm.h"

MESHATTN_EXPORT(cuda, PoseSkeleton)
