#include "sample_points/algorithm.h"

MESHATTN_EXPORT(MESHATTN_TARGET, SamplePoints)
