// The CUDA variants, between which edge_attention.cu chooses.
#pragma once

#include "edge_attention/edge_attention.h"

namespace meshattn::cuda {

// These need keys and values in full precision.
template <class T>
void run_general(const EdgeAttention<T>& args, const Context& context);
template <class T>
void run_general(const EdgeAttentionBackward<T>& args, const Context& context);

void run_on_tensor_cores(const EdgeAttention<float>& args, const Context& context);
// Needs the statistics of the function above.
void run_on_tensor_cores(const EdgeAttentionBackward<float>& args, const Context& context);

// The size of the backward pass's per-edge workspace, in floating point because it can exceed 64 bits.
double get_key_term_bytes(const AttentionInputs<float>& in);

}  // namespace meshattn::cuda
