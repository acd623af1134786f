#include "sample_points/algorithm.h"

MESHATTN_EXPORT(cuda, SamplePoints)
