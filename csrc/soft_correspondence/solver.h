// What the forward and backward passes share: the normalised points, the schedule and the history.
//
// Rounds are grouped into epochs. An epoch exponentiates once: it shifts the logits so that every row and
// every column peaks at exactly 0, and its half-steps are then plain products with that kernel K:
// u = 1 / (K v) and v = 1 / (K^T u). A round changes u_i v_j by at most a factor of rows x columns, so the
// sizes alone say how many rounds may pass before an entry that underflowed could matter.
//
// A last round whose column step nobody needs, with landmarks or with no iterations, is plain attention. It
// is an epoch of its own, which passes over the tiles once in each direction and holds none.
#pragma once

#include "soft_correspondence/forward_steps.h"
#include "soft_correspondence/soft_correspondence.h"

namespace meshattn::sinkhorn {

template <class T, class Device>
class Solver {
 protected:
  struct Epoch {
    int64_t first_round, last_round;
    bool is_attention;
  };

  // Each round's part of the history. The first round of an epoch holds the kernel's vectors too.
  enum ColumnVector { kBias, kColumnOffsets, kStartScalings, kColumnScalings, kColumnVectors };
  enum RowVector { kRowOffsets, kRowScalings, kRowVectors };

  Solver(const SinkhornInputs<T>& inputs, const SinkhornOutputs<T>& outputs, bool backward,
         typename Device::Options options, Arena& arena)
      : inputs_(inputs),
        outputs_(outputs),
        last_rows_(inputs.landmarks ? inputs.landmark_count : inputs.x_count),
        full_rounds_(inputs.rounds - (inputs.landmarks || (inputs.rounds == 1 && inputs.x_channels == 0))),
        epoch_length_(longest_safe_epoch()),
        keeps_(Device::kCanKeep && outputs.kept),
        capacity_(capacity(options.problems, backward)),
        device_(capacity_, options, arena),
        x_(device_.matrix(arena, inputs.x_count, inputs.dimension + 1)),
        y_(device_.matrix(arena, inputs.y_count, inputs.dimension + 1)),
        landmark_x_(device_.matrix(arena, inputs.landmark_count, inputs.dimension + 1)),
        x_sums_(array<SumPair>(arena, inputs.dimension)),
        y_sums_(array<SumPair>(arena, inputs.dimension)),
        frame_{array<double>(arena, inputs.dimension), array<double>(arena, inputs.dimension),
               array<double>(arena, inputs.dimension), array<double>(arena, 1)} {}

  // Turns to a group of problems and normalises their embeddings.
  void begin(int64_t first_problem, int64_t problems) {
    first_problem_ = first_problem;
    device_.select(problems);
    const int64_t x_count = inputs_.x_count, y_count = inputs_.y_count, dimension = inputs_.dimension;
    const auto x = argument(inputs_.x, x_count, dimension), y = argument(inputs_.y, y_count, dimension);
    device_.sum(x_count, dimension, MomentTerm<T>{x}, x_sums_);
    device_.sum(y_count, dimension, MomentTerm<T>{y}, y_sums_);
    device_.map(
        1, 1, FindFrame<T>{x, y, x_sums_, y_sums_, frame_, x_count, y_count, dimension, scaled_mean_cost()});
    device_.map(x_count, dimension, Normalize<T>{x, frame_.x_mean, frame_.scale, x_});
    device_.map(y_count, dimension, Normalize<T>{y, frame_.y_mean, frame_.scale, y_});
    device_.map(inputs_.landmark_count, dimension, GatherLandmarks<T>{row_choice(), x_, landmark_x_});
  }

  Epoch epoch_of(int64_t round) const {
    if (round == full_rounds_) return {round, round, true};
    const int64_t first_round = round - round % epoch_length_;
    return {first_round, smaller(first_round + epoch_length_, full_rounds_) - 1, false};
  }

  GibbsKernel<T> kernel_of(Epoch epoch) const {
    const bool on_landmarks = epoch.is_attention && inputs_.landmarks;
    const int64_t kept_rows = round_up(inputs_.x_count, kSinkhornTileRows);
    const int64_t kept_columns = round_up(inputs_.y_count, kSinkhornTileColumns);
    return {on_landmarks ? landmark_x_ : x_,
            y_,
            history(epoch.first_round, kBias),
            history(epoch.first_round, kRowOffsets),
            history(epoch.first_round, kColumnOffsets),
            on_landmarks ? inputs_.landmark_count : inputs_.x_count,
            inputs_.y_count,
            inputs_.dimension,
            keeps_ ? argument(outputs_.kept, kept_rows, kept_columns).data : nullptr};
  }

  Matrix<T> history(int64_t round, ColumnVector vector) const {
    return history_at(round, vector * inputs_.y_count);
  }

  Matrix<T> history(int64_t round, RowVector vector) const {
    return history_at(round, kColumnVectors * inputs_.y_count + vector * history_rows());
  }

  Matrix<T> column_scalings_before(int64_t round) const {
    return round == epoch_of(round).first_round ? history(round, kStartScalings)
                                                : history(round - 1, kColumnScalings);
  }

  // The current group's part of a contiguous array in the contract.
  template <class Element>
  Matrix<Element> argument(Element* data, int64_t points, int64_t channels) const {
    return {data ? data + first_problem_ * points * channels : nullptr, points * channels, channels};
  }

  template <class Element>
  Matrix<Element> array(Arena& arena, int64_t count) const {
    return {arena.take<Element>(capacity_.problems * count), count, 1};
  }

  RowChoice row_choice() const {
    return {argument(inputs_.landmarks, inputs_.landmark_count, 1), inputs_.x_count};
  }

  double scaled_mean_cost() const { return kLog2E<double> / (inputs_.sigma * inputs_.sigma); }

  // Overwrites both results with their products with the last epoch's kernel, which must be loaded.
  void apply_kernel(const Product<T>& to_rows, const Product<T>& to_columns) {
    device_.map(last_rows_, to_rows.channels, Fill<T>{to_rows.result, 0});
    device_.map(inputs_.y_count, to_columns.channels, Fill<T>{to_columns.result, 0});
    device_.multiply(to_rows, to_columns, {}, {});
  }

  const SinkhornInputs<T> inputs_;
  const SinkhornOutputs<T> outputs_;
  const int64_t last_rows_, full_rounds_, epoch_length_;
  const bool keeps_;
  const Capacity capacity_;
  Device device_;
  const Matrix<T> x_, y_, landmark_x_;  // normalised, with a spare channel for the backward pass
  const Matrix<SumPair> x_sums_, y_sums_;
  const Frame frame_;

 private:
  Capacity capacity(int64_t problems, bool backward) const {
    const int64_t rows = full_rounds_ ? larger(inputs_.x_count, last_rows_) : last_rows_;
    const int64_t rank = inputs_.x_channels + inputs_.y_channels + 2 * epoch_length_;
    // Only the last of the epochs is kept.
    const bool holds_tiles = keeps_ ? backward && full_rounds_ > epoch_length_ : full_rounds_ > 0;
    return {problems,
            rows,
            inputs_.y_count,
            inputs_.dimension,
            backward ? rank : 0,
            backward ? inputs_.y_channels + inputs_.dimension + 1 : inputs_.x_channels,
            holds_tiles,
            !backward || full_rounds_ > 0};
  }

  // By float32's range for both precisions, so that float64 checks the same code.
  int64_t longest_safe_epoch() const {
    constexpr double kProductBits = 126 - 24;  // an underflowed entry stays below one rounding
    constexpr double kScalingBits = 56;        // and the values that a scaling multiplies keep a wide range
    const double x_bits = log2(inputs_.x_count + 1.0), y_bits = log2(inputs_.y_count + 1.0);
    const double rounds = smaller(kProductBits / (x_bits + y_bits), kScalingBits / larger(x_bits, y_bits));
    return larger<int64_t>(smaller(int64_t(rounds), inputs_.rounds), 1);
  }

  int64_t history_rows() const { return inputs_.x_count + inputs_.landmark_count; }

  Matrix<T> history_at(int64_t round, int64_t offset) const {
    const int64_t per_round = kColumnVectors * inputs_.y_count + kRowVectors * history_rows();
    return argument(outputs_.history, inputs_.rounds * per_round, 1).from_channel(round * per_round + offset);
  }

  int64_t first_problem_ = 0;
};

// The workspace that a pass takes with these options.
template <class Pass, class Contract, class Options>
int64_t workspace_bytes(const Contract& args, Options options) {
  Arena arena;
  const Pass measured(args, options, arena);
  return arena.next;
}

}  // namespace meshattn::sinkhorn
