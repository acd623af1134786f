// The graph and the per-element mathematics, shared by the CPU and CUDA kernels.
#pragma once

#include "core/numerics.h"
#include "edge_attention/edge_attention.h"

namespace meshattn {

// A row is one node of one instance: an index into keys or values without their last dimension.
template <class T>
MESHATTN_INLINE int64_t row_count(const AttentionInputs<T>& in) {
  return in.batch * in.nodes * in.sites;
}

// The row of an instance's node 0. Its other nodes follow at steps of `sites`.
template <class T>
MESHATTN_INLINE int64_t first_row(const AttentionInputs<T>& in, int64_t instance) {
  return instance / in.sites * in.nodes * in.sites + instance % in.sites;
}

struct Span {
  int64_t begin, end;
};

// Where a node's entries lie in the neighbour list. Safe whatever the offsets hold.
template <class T>
MESHATTN_INLINE Span entries_of(const AttentionInputs<T>& in, int64_t node) {
  if (!in.offsets) return {0, in.nodes};
  const int64_t begin = smaller(larger(in.offsets[node], int64_t(0)), in.neighbour_count);
  return {begin, smaller(larger(in.offsets[node + 1], begin), in.neighbour_count)};
}

// The node that an entry names, or -1 if there is none.
template <class T>
MESHATTN_INLINE int64_t node_at(const AttentionInputs<T>& in, int64_t entry) {
  const int64_t node = in.offsets ? in.neighbours[entry] : entry;
  return uint64_t(node) < uint64_t(in.nodes) ? node : -1;
}

// NaN passes through this and its gradient, as in torch.
template <class V>
MESHATTN_INLINE V relu(V x) {
  return larger(V{}, x);
}

template <class V>
MESHATTN_INLINE V relu_gradient(V activation, V gradient) {
  return activation <= V{} ? V{} : gradient;
}

template <class V>
MESHATTN_INLINE V first_layer(V neighbour_key, V centre_key, V bias) {
  return relu(neighbour_key - centre_key + bias);
}

// A softmax weight before division by the total. Subtracting first keeps huge logits exact.
template <class T, class V>
MESHATTN_INLINE V relative_weight(V logit, V largest_logit) {
  return power_of_two((logit - largest_logit) * kLog2E<T>);
}

// `value_gradient` is the edge's softmax weight times the gradient of the centre's output.
template <class V>
MESHATTN_INLINE V logit_gradient(V value_gradient, V value, V output) {
  return value_gradient * (value - output);
}

// Offsets into one array of partial sums for all four parameters. b1 comes first, and w3 is transposed.
struct ParameterLayout {
  int64_t w2, b2, w3, size;

  template <class T>
  MESHATTN_INLINE explicit ParameterLayout(const AttentionInputs<T>& in)
      : w2(in.first_width),
        b2(w2 + in.first_width * in.second_width),
        w3(b2 + in.second_width),
        size(w3 + in.channels * in.second_width) {}
};

template <class T>
MESHATTN_INLINE T& parameter_gradient(const EdgeAttentionBackward<T>& args, int64_t index) {
  const ParameterLayout layout(args.inputs);
  if (index < layout.w2) return args.grad_b1[index];
  if (index < layout.b2) return args.grad_w2[index - layout.w2];
  if (index < layout.w3) return args.grad_b2[index - layout.b2];
  const int64_t position = index - layout.w3, width = args.inputs.second_width;
  return args.grad_w3[position % width * args.inputs.channels + position / width];
}

}  // namespace meshattn
