// The passes of a PointNet's MLP that lie between its matrix products, which BLAS does.
//
// Rows come in groups of `size`, one group to a ball. Sums are left as one partial sum a group or a chunk,
// which makes them repeatable. All sizes are at least 1.
//
// `Row` is the element type of the arrays that have one entry per row: T, or BFloat16Bits with T = float. In
// the latter case every array is aligned to 16 bytes.
#pragma once

#include "core/kernel.h"

namespace meshattn {

using BFloat16Bits = uint16_t;

template <template <class, class> class Contract>
using WithBFloat16Rows = Contract<float, BFloat16Bits>;

struct GroupShape {
  int64_t groups, size, channels;
};

// Each output is (groups, channels). Either pair may be null.
template <class T, class Row = T>
struct GroupSummary {
  static constexpr const char* name = "group_summary";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const Row* rows;  // (groups, size, channels)
  GroupShape shape;
  T* means;
  T* variances;
  T* maxima;   // NaN beats every number
  T* winners;  // the first row that has the maximum; a float, so that it shares the maximum's SIMD lanes
};

// The gradient of GroupSummary: offset + slope * (rows - mean), which reaches the rows through the moments,
// plus the gradient of each maximum in the row that has it.
struct GroupSummaryBackward {
  static constexpr const char* name = "group_summary_backward";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const BFloat16Bits* rows;  // (groups, size, channels)
  GroupShape shape;
  const float* mean;  // (channels), like the next two
  const float* offset;
  const float* slope;
  const float* argmax_indices;  // (groups, channels), like the next
  const float* maxima_gradient;
  BFloat16Bits* rows_gradient;
};

// relu((rows - mean) * scale + bias)
template <class T, class Row = T>
struct NormalizedRows {
  const Row* rows;  // (groups, size, channels)
  const T* mean;    // (channels), like the next two
  const T* scale;
  const T* bias;
  GroupShape shape;
};

template <class T, class Row = T>
struct NormRelu {
  static constexpr const char* name = "norm_relu";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  NormalizedRows<T, Row> input;
  Row* output;
};

// Each group's share of the gradients of the bias and the scale.
template <class T, class Row = T>
struct NormReluSums {
  static constexpr const char* name = "norm_relu_sums";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  NormalizedRows<T, Row> input;
  const Row* output_gradient;
  T* bias_gradients;  // (groups, channels), like the next
  T* scale_gradients;
};

// The rows' own gradient, plus offset + slope * (rows - mean), which reaches them through the moments.
template <class T, class Row = T>
struct NormReluBackward {
  static constexpr const char* name = "norm_relu_backward";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  NormalizedRows<T, Row> input;
  const Row* output_gradient;
  const T* offset;  // (channels), like the next
  const T* slope;
  Row* rows_gradient;
};

// The gradient of each group's maximum of rows * weight^T, which touches one row for each output.
template <class T>
struct PooledLinearBackward {
  static constexpr const char* name = "pooled_linear_backward";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const T* rows;             // (groups, size, channels)
  const T* weight;           // (outputs, channels)
  const T* winners;          // (groups, outputs); one out of range counts as row 0
  const T* maxima_gradient;  // (groups, outputs)
  GroupShape shape;
  int64_t outputs, groups_per_chunk;
  T* rows_gradient;     // added to
  T* weight_gradients;  // (chunks, outputs, channels)
};

}  // namespace meshattn
