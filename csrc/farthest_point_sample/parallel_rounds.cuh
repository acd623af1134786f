#pragma once

#include "farthest_point_sample/farthest_point_sample.h"

namespace meshattn::cuda {

// The `rounds` variant. Requires can_sort_spatially(args).
void sample_in_parallel_rounds(const FarthestPointSample<float>& args, const Context& context);

}  // namespace meshattn::cuda
