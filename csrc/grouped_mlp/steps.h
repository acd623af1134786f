// Every pass is a step for one item and one channel: a CUDA thread takes one or eight neighbouring
// channels, and a SIMD vector several. `Lanes` says which: it has the type V, and OneLane's functions.
#pragma once

#include "grouped_mlp/lanes.h"

namespace meshattn::grouped_mlp {

struct Extent {
  int64_t items, channels;
  int64_t reads;  // of each step, roughly
};

// The first of equal maxima wins, and a NaN makes the result NaN.
template <class Lanes>
struct RunningMaximum {
  using V = typename Lanes::V;
  V best, argmax = {}, not_a_number = {};

  MESHATTN_INLINE void update(const V& value, const V& row) {
    argmax = Lanes::if_at_most(value, best, argmax, row);
    best = Lanes::if_at_most(value, best, best, value);
    not_a_number = Lanes::if_at_most(value, value, not_a_number, value);
  }

  template <class T>
  MESHATTN_INLINE void store(T* maxima, T* argmax_indices) const {
    Lanes::store(maxima, best + not_a_number);
    Lanes::store(argmax_indices, argmax);
  }
};

template <class T, class Row>
struct Summarize : GroupSummary<T, Row> {
  MESHATTN_INLINE Extent extent() const {
    return {this->shape.groups, this->shape.channels, this->shape.size};
  }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t group, int64_t channel) const {
    using V = typename Lanes::V;
    const int64_t size = this->shape.size, stride = this->shape.channels, place = group * stride + channel;
    const Row* column = this->rows + group * size * stride + channel;
    if (this->means) {
      // About the first row, so that a large mean costs the sum no digits.
      const V first = Lanes::load(column), share = Lanes::splat(1 / T(size));
      V sum = {}, squares = {};
      for (int64_t row = 1; row < size; ++row) sum = sum + (Lanes::load(column + row * stride) - first);
      const V mean = first + sum * share;
      for (int64_t row = 0; row < size; ++row) {
        const V deviation = Lanes::load(column + row * stride) - mean;
        squares = multiply_add(deviation, deviation, squares);
      }
      Lanes::store(this->means + place, mean);
      Lanes::store(this->variances + place, squares * share);
    }
    if (this->maxima) {
      RunningMaximum<Lanes> maximum{Lanes::load(column)};
      for (int64_t row = 1; row < size; ++row) {
        maximum.update(Lanes::load(column + row * stride), Lanes::splat(T(row)));
      }
      maximum.store(this->maxima + place, this->winners + place);
    }
  }
};

// Reads each row once, since a GPU's caches cannot hold the groups in flight between two passes. The moments
// are taken about the first row, and float32 sums lose far fewer digits than bfloat16 rows lack.
template <>
template <class Lanes>
MESHATTN_INLINE void Summarize<float, BFloat16Bits>::step(int64_t group, int64_t channel) const {
  using V = typename Lanes::V;
  const BFloat16Bits* column = rows + group * shape.size * shape.channels + channel;
  const V first = Lanes::load(column);
  V sum = {}, squares = {};
  RunningMaximum<Lanes> maximum{first};
  for (int row = 1; row < int(shape.size); ++row) {
    const V value = Lanes::load(column + row * shape.channels), difference = value - first;
    sum = sum + difference;
    squares = multiply_add(difference, difference, squares);
    if (maxima) maximum.update(value, Lanes::splat(float(row)));
  }
  const int64_t index = group * shape.channels + channel;
  if (means) {
    const V weight = Lanes::splat(1 / float(shape.size)), shift = sum * weight;
    Lanes::store(means + index, first + shift);
    Lanes::store(variances + index, squares * weight - shift * shift);
  }
  if (maxima) maximum.store(maxima + index, winners + index);
}

struct SummaryInputGradient : GroupSummaryBackward {
  MESHATTN_INLINE Extent extent() const { return {shape.groups, shape.channels, shape.size}; }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t group, int64_t channel) const {
    using V = typename Lanes::V;
    const V center = Lanes::load(mean + channel), factor = Lanes::load(slope + channel);
    const V constant = Lanes::load(offset + channel), zero = {};
    const V argmax = Lanes::load(argmax_indices + group * shape.channels + channel);
    const V constant_at_argmax = constant + Lanes::load(maxima_gradient + group * shape.channels + channel);
    for (int row = 0; row < int(shape.size); ++row) {
      const int64_t index = (group * shape.size + row) * shape.channels + channel;
      const V distance = argmax - Lanes::splat(float(row));
      const V addend = Lanes::if_at_most(distance * distance, zero, constant_at_argmax, constant);
      Lanes::store(rows_gradient + index, multiply_add(Lanes::load(rows + index) - center, factor, addend));
    }
  }
};

template <class Lanes>
struct Normalized {
  typename Lanes::V centred, scale, value;

  template <class T, class Row>
  MESHATTN_INLINE Normalized(const NormalizedRows<T, Row>& input, int64_t place, int64_t channel)
      : centred(Lanes::load(input.rows + place) - Lanes::load(input.mean + channel)),
        scale(Lanes::load(input.scale + channel)),
        value(multiply_add(centred, scale, Lanes::load(input.bias + channel))) {}

  // Zero where the ReLU is closed.
  MESHATTN_INLINE typename Lanes::V gate(typename Lanes::V passing) const {
    const typename Lanes::V zero = {};
    return Lanes::if_at_most(value, zero, zero, passing);
  }
};

MESHATTN_INLINE Extent each_row(GroupShape shape) { return {shape.groups * shape.size, shape.channels, 1}; }

template <class T, class Row>
struct Activate : NormRelu<T, Row> {
  MESHATTN_INLINE Extent extent() const { return each_row(this->input.shape); }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t row, int64_t channel) const {
    const int64_t place = row * this->input.shape.channels + channel;
    const Normalized<Lanes> normalized(this->input, place, channel);
    Lanes::store(this->output + place, normalized.gate(normalized.value));
  }
};

template <class T, class Row>
struct SumGradients : NormReluSums<T, Row> {
  MESHATTN_INLINE Extent extent() const {
    return {this->input.shape.groups, this->input.shape.channels, this->input.shape.size};
  }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t group, int64_t channel) const {
    const GroupShape shape = this->input.shape;
    typename Lanes::V of_bias = {}, of_scale = {};
    for (int64_t row = group * shape.size; row < (group + 1) * shape.size; ++row) {
      const int64_t place = row * shape.channels + channel;
      const Normalized<Lanes> normalized(this->input, place, channel);
      const auto gradient = normalized.gate(Lanes::load(this->output_gradient + place));
      of_bias = of_bias + gradient;
      of_scale = multiply_add(gradient, normalized.centred, of_scale);
    }
    Lanes::store(this->bias_gradients + group * shape.channels + channel, of_bias);
    Lanes::store(this->scale_gradients + group * shape.channels + channel, of_scale);
  }
};

template <class T, class Row>
struct PullRows : NormReluBackward<T, Row> {
  MESHATTN_INLINE Extent extent() const { return each_row(this->input.shape); }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t row, int64_t channel) const {
    const int64_t place = row * this->input.shape.channels + channel;
    const Normalized<Lanes> normalized(this->input, place, channel);
    const auto gradient = normalized.gate(Lanes::load(this->output_gradient + place));
    const auto through_moments = multiply_add(normalized.centred, Lanes::load(this->slope + channel),
                                              Lanes::load(this->offset + channel));
    Lanes::store(this->rows_gradient + place, multiply_add(gradient, normalized.scale, through_moments));
  }
};

// Where the row that won an output starts.
template <class T>
MESHATTN_INLINE int64_t winning_row(const PooledLinearBackward<T>& args, int64_t group, int64_t output) {
  const T winner = args.winners[group * args.outputs + output];
  const int64_t row = winner >= 0 && winner < T(args.shape.size) ? int64_t(winner) : 0;
  return (group * args.shape.size + row) * args.shape.channels;
}

template <class T>
struct PullWinners : PooledLinearBackward<T> {
  MESHATTN_INLINE Extent extent() const { return {this->shape.groups, this->shape.channels, this->outputs}; }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t group, int64_t channel) const {
    for (int64_t output = 0; output < this->outputs; ++output) {
      T* sum = this->rows_gradient + winning_row(*this, group, output) + channel;
      const auto gradient = Lanes::splat(this->maxima_gradient[group * this->outputs + output]);
      const auto weight = Lanes::load(this->weight + output * this->shape.channels + channel);
      Lanes::store(sum, multiply_add(gradient, weight, Lanes::load(sum)));
    }
  }
};

template <class T>
struct PullWeight : PooledLinearBackward<T> {
  MESHATTN_INLINE Extent extent() const {
    const int64_t chunks = ceil_divide(this->shape.groups, this->groups_per_chunk);
    return {chunks * this->outputs, this->shape.channels, this->groups_per_chunk};
  }

  template <class Lanes>
  MESHATTN_INLINE void step(int64_t item, int64_t channel) const {
    const int64_t first = item / this->outputs * this->groups_per_chunk, output = item % this->outputs;
    const int64_t end = smaller(first + this->groups_per_chunk, this->shape.groups);
    typename Lanes::V sum = {};
    for (int64_t group = first; group < end; ++group) {
      const auto gradient = Lanes::splat(this->maxima_gradient[group * this->outputs + output]);
      sum =
          multiply_add(gradient, Lanes::load(this->rows + winning_row(*this, group, output) + channel), sum);
    }
    Lanes::store(this->weight_gradients + item * this->shape.channels + channel, sum);
  }
};

}  // namespace meshattn::grouped_mlp

// Publishes every contract, given the target's `sweep<T, Row>(pass, context)`.
#define MESHATTN_EXPORT_GROUPED_MLP(target)                                       \
  namespace meshattn::target {                                                    \
  template <class T, class Row>                                                   \
  static void run(const GroupSummary<T, Row>& args, const Context& context) {     \
    sweep<T, Row>(grouped_mlp::Summarize<T, Row>{args}, context);                 \
  }                                                                               \
  static void run(const GroupSummaryBackward& args, const Context& context) {     \
    sweep<float, BFloat16Bits>(grouped_mlp::SummaryInputGradient{args}, context); \
  }                                                                               \
  template <class T, class Row>                                                   \
  static void run(const NormRelu<T, Row>& args, const Context& context) {         \
    sweep<T, Row>(grouped_mlp::Activate<T, Row>{args}, context);                  \
  }                                                                               \
  template <class T, class Row>                                                   \
  static void run(const NormReluSums<T, Row>& args, const Context& context) {     \
    sweep<T, Row>(grouped_mlp::SumGradients<T, Row>{args}, context);              \
  }                                                                               \
  template <class T, class Row>                                                   \
  static void run(const NormReluBackward<T, Row>& args, const Context& context) { \
    sweep<T, Row>(grouped_mlp::PullRows<T, Row>{args}, context);                  \
  }                                                                               \
  template <class T>                                                              \
  static void run(const PooledLinearBackward<T>& args, const Context& context) {  \
    sweep<T, T>(grouped_mlp::PullWinners<T>{args}, context);                      \
    sweep<T, T>(grouped_mlp::PullWeight<T>{args}, context);                       \
  }                                                                               \
  }                                                                               \
  MESHATTN_EXPORT_FLOATS(target, GroupSummary)                                    \
  MESHATTN_EXPORT_FLOATS(target, NormRelu)                                        \
  MESHATTN_EXPORT_FLOATS(target, NormReluSums)                                    \
  MESHATTN_EXPORT_FLOATS(target, NormReluBackward)                                \
  MESHATTN_EXPORT_FLOATS(target, PooledLinearBackward)                            \
  MESHATTN_EXPORT(target, GroupSummaryBackward)                                   \
  MESHATTN_EXPORT(target, WithBFloat16Rows<GroupSummary>)                         \
  MESHATTN_EXPORT(target, WithBFloat16Rows<NormRelu>)                             \
  MESHATTN_EXPORT(target, WithBFloat16Rows<NormReluSums>)                         \
  MESHATTN_EXPORT(target, WithBFloat16Rows<NormReluBackward>)
