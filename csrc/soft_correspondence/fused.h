// The float32 CUDA path for sm_80 and later, which takes one cooperative launch per pass.
//
// Both passes work in the base-2 log domain. Step s is a softmax of logits + potentials(s - 1): over each row
// if s is odd, and over each column if s is even. Its negated log-sum-exp is potentials(s). The blocks
// partition the matrix in both directions, so a step ends in one grid barrier, after which each block merges
// the partial results that it needs in a fixed order.
#pragma once

#include "soft_correspondence/soft_correspondence.h"

namespace meshattn::cuda::fused_sinkhorn {

// Independent of the channel counts, which the backward pass may set to 0: both passes must take one path.
bool is_supported(const SinkhornInputs<float>& inputs, const Context& context);

void launch_pass(const SoftCorrespondence<float>& args, const Context& context);
void launch_pass(const SoftCorrespondenceBackward<float>& args, const Context& context);

}  // namespace meshattn::cuda::fused_sinkhorn
