// Attention with one weight per edge and channel, over a mesh's one-rings or over all frames of a window.
//
//   logits_ij = relu(relu(key_j - key_i + b1) @ w2 + b2) @ w3
//   output_i  = sum over j of softmax_j(logits_ij) * value_j, channel by channel
//
// Each (batch, site) pair is one instance of a graph on `nodes`. A mesh has one site and its vertices are the
// nodes; a window's nodes are its frames and its sites are the vertices. Offsets are clamped to the list, and
// neighbours out of range are skipped. A node with no neighbour at all, not even itself, gives NaN.
#pragma once

#include "core/float_format.h"
#include "core/kernel.h"

namespace meshattn {

// Both hidden widths are positive multiples of this. Narrower layers are padded with zeros by the caller.
constexpr int kWidthStep = 16;

// `tensor_cores` needs sm_80, float32, both hidden widths equal to kWidthStep, and a channel count that is at
// most 8 or a multiple of 4. `general` takes any input.
constexpr const char* kEdgeAttentionCudaVariants = "tensor_cores general";

// No size is zero, and on a GPU every array of floats, here and below, is aligned to 16 bytes.
template <class T>
struct AttentionInputs {
  const T* keys;              // (batch, nodes, sites, first_width)
  const T* values;            // (batch, nodes, sites, channels)
  const T* b1;                // (first_width)
  const T* w2;                // (first_width, second_width)
  const T* b2;                // (second_width)
  const T* w3;                // (second_width, channels)
  const int64_t* offsets;     // (nodes + 1) into `neighbours`, or null for the complete graph
  const int64_t* neighbours;  // (neighbour_count), ascending for each node; i lists j if j lists i
  int64_t batch, nodes, sites, neighbour_count, first_width, second_width, channels;
  // How keys, values and their gradients are stored. Half precision needs CUDA and T = float.
  FloatFormat key_format, value_format;
};

template <class T>
struct EdgeAttention {
  static constexpr const char* name = "edge_attention";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = kEdgeAttentionCudaVariants;

  AttentionInputs<T> inputs;
  T* output;  // like values
  // Null, or (3, *values.shape) for the backward pass. Only `tensor_cores` writes it: see
  // softmax_statistics.cuh.
  T* statistics;
};

// Each gradient has the shape of what it is the gradient of.
template <class T>
struct EdgeAttentionBackward {
  static constexpr const char* name = "edge_attention_backward";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = kEdgeAttentionCudaVariants;

  AttentionInputs<T> inputs;
  const T* statistics;  // of the forward pass, or null. Only `tensor_cores` reads them
  const T* grad_output;
  T *grad_keys, *grad_values, *grad_b1, *grad_w2, *grad_b2, *grad_w3;
};

}  // namespace meshattn
