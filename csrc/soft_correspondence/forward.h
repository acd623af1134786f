// The forward pass, written once for any device (device.h).
#pragma once

#include "soft_correspondence/solver.h"

namespace meshattn::sinkhorn {

template <class T, class Device>
class ForwardPass : Solver<T, Device> {
  using Base = Solver<T, Device>;
  using Base::argument, Base::history, Base::device_, Base::inputs_, Base::outputs_, Base::last_rows_;
  using typename Base::Epoch;

 public:
  ForwardPass(const SoftCorrespondence<T>& args, typename Device::Options options, Arena& arena)
      : Base(args.inputs, args.outputs, false, options, arena),
        to_rows_{device_.matrix(arena, inputs_.y_count, inputs_.y_channels + 1),
                 device_.matrix(arena, last_rows_, inputs_.y_channels + 1), inputs_.y_channels},
        to_columns_{device_.matrix(arena, last_rows_, inputs_.x_channels),
                    device_.matrix(arena, inputs_.y_count, inputs_.x_channels), inputs_.x_channels} {}

  void run(int64_t first_problem, int64_t problems) {
    this->begin(first_problem, problems);
    for (int64_t round = 0; round < inputs_.rounds; ++round) {
      const Epoch epoch = this->epoch_of(round);
      if (round == epoch.first_round) start(epoch);
      if (epoch.is_attention) return attend();
      device_.template sweep<SumProduct>(this->column_scalings_before(round),
                                         SetScaling<T>{history(round, Base::kRowScalings)},
                                         SetScaling<T>{history(round, Base::kColumnScalings)});
    }
    apply_plans();
  }

 private:
  void start(Epoch epoch) {
    const GibbsKernel<T> kernel = this->kernel_of(epoch);
    const EpochStart<T> start{kernel.bias, kernel.column_offsets,
                              history(epoch.first_round, Base::kStartScalings),
                              epoch.is_attention ? kInfinity<double> : this->scaled_mean_cost()};
    if (epoch.first_round == 0) {
      device_.map(kernel.columns, 1, StartFirstEpoch<T>{kernel.y, this->frame_.gap, kernel.dimension, start});
    } else {
      const GibbsKernel<T> previous = this->kernel_of(this->epoch_of(epoch.first_round - 1));
      const Matrix<T> scalings = history(epoch.first_round - 1, Base::kColumnScalings);
      device_.map(kernel.columns, 1,
                  StartNextEpoch<T>{previous.bias, previous.column_offsets, scalings, start});
    }
    if (epoch.is_attention) return device_.load(kernel, Reuse::never);
    device_.load(kernel, kernel.kept ? Reuse::keep : Reuse::in_workspace);
    device_.template sweep<MaxPlus>(start.excess, SetRowOffset<T>{kernel.row_offsets},
                                    SetColumnOffset<T>{kernel.column_offsets, start.scalings});
  }

  // The spare channel carries the rows' sums.
  void attend() {
    const int64_t round = inputs_.rounds - 1, rows = last_rows_, columns = inputs_.y_count;
    const int64_t channels = inputs_.y_channels;
    const Matrix<T> u = history(round, Base::kRowScalings), v_before = this->column_scalings_before(round);
    const auto values = argument(inputs_.y_values, columns, channels);
    device_.map(columns, channels, ScalePoints<T, const T>{values, v_before, to_rows_.operand});
    device_.map(columns, 1, Copy<T, T>{v_before, to_rows_.operand.from_channel(channels)});
    device_.attend({to_rows_.operand, to_rows_.result, channels + 1});
    device_.map(rows, 1, Invert<T>{to_rows_.result.from_channel(channels), u});
    const auto matches = argument(outputs_.x_matches, rows, channels);
    device_.map(rows, channels, ScalePoints<T, T>{to_rows_.result, u, matches, this->row_choice(), NAN});
  }

  // P = diag(u) K diag(v_before) and Q = diag(v) K^T diag(u).
  void apply_plans() {
    const int64_t round = inputs_.rounds - 1, rows = last_rows_, columns = inputs_.y_count;
    const int64_t x_channels = inputs_.x_channels, y_channels = inputs_.y_channels;
    const Matrix<T> u = history(round, Base::kRowScalings), v = history(round, Base::kColumnScalings);
    const auto x_values = argument(inputs_.x_values, rows, x_channels);
    const auto y_values = argument(inputs_.y_values, columns, y_channels);
    device_.map(rows, x_channels, ScalePoints<T, const T>{x_values, u, to_columns_.operand});
    device_.map(columns, y_channels,
                ScalePoints<T, const T>{y_values, this->column_scalings_before(round), to_rows_.operand});
    this->apply_kernel(to_rows_, to_columns_);
    const auto x_matches = argument(outputs_.x_matches, rows, y_channels);
    const auto y_matches = argument(outputs_.y_matches, columns, x_channels);
    device_.map(rows, y_channels, ScalePoints<T, T>{to_rows_.result, u, x_matches, this->row_choice(), NAN});
    device_.map(columns, x_channels, ScalePoints<T, T>{to_columns_.result, v, y_matches});
  }

  const Product<T> to_rows_, to_columns_;
};

}  // namespace meshattn::sinkhorn
