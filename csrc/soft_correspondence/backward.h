// The exact gradient through every round, written once for any device (device.h).
//
// Within an epoch every plan is the same kernel K between two diagonal scalings, so the logits' gradient S'
// is K times a matrix of low rank, element by element: one rank for each value channel and two for each
// round. Vector sweeps find its factors, last round first. One more sweep builds S' tile by tile and
// contracts it with both sets of points.
#pragma once

#include "soft_correspondence/backward_steps.h"
#include "soft_correspondence/solver.h"

namespace meshattn::sinkhorn {

template <class T, class Device>
class BackwardPass : Solver<T, Device> {
  using Base = Solver<T, Device>;
  using Base::argument, Base::history, Base::device_, Base::inputs_, Base::outputs_, Base::last_rows_;
  using Base::capacity_, Base::frame_;
  using typename Base::Epoch;

 public:
  BackwardPass(const SoftCorrespondenceBackward<T>& args, typename Device::Options options, Arena& arena)
      : Base(args.inputs, args.outputs, true, options, arena),
        args_(args),
        row_factors_(device_.matrix(arena, capacity_.rows, capacity_.rank)),
        column_factors_(device_.matrix(arena, inputs_.y_count, capacity_.rank)),
        x_value_sums_(device_.matrix(arena, last_rows_, inputs_.x_channels)),
        y_value_sums_(device_.matrix(arena, inputs_.y_count, inputs_.y_channels)),
        x_pulls_(device_.matrix(arena, inputs_.x_count, inputs_.dimension + 1)),
        y_pulls_(device_.matrix(arena, inputs_.y_count, inputs_.dimension + 1)),
        landmark_pulls_(device_.matrix(arena, inputs_.landmark_count, inputs_.dimension + 1)),
        row_seeds_(this->template array<double>(arena, last_rows_)),
        column_seeds_(this->template array<double>(arena, inputs_.y_count)),
        potential_gradients_(this->template array<double>(arena, inputs_.y_count)),
        dilation_(this->template array<double>(arena, 1)) {}

  void run(int64_t first_problem, int64_t problems) {
    this->begin(first_problem, problems);
    if (!args_.x_gradient && !args_.y_gradient) {
      const Epoch last = this->epoch_of(inputs_.rounds - 1);
      device_.load(this->kernel_of(last), reuse_of(last));
      set_value_factors();
      this->apply_kernel(x_value_product(args_.x_values_gradient), y_value_product(args_.y_values_gradient));
      return set_value_gradients();
    }
    prepare_pulls(inputs_.x_count, this->x_, x_pulls_);
    prepare_pulls(inputs_.y_count, this->y_, y_pulls_);
    prepare_pulls(inputs_.landmark_count, this->landmark_x_, landmark_pulls_);
    for (int64_t round = inputs_.rounds - 1; round >= 0;) {
      const Epoch epoch = this->epoch_of(round);
      const GibbsKernel<T> kernel = this->kernel_of(epoch);
      device_.load(kernel, reuse_of(epoch));
      epoch.is_attention ? reverse_attention(kernel) : reverse_epoch(epoch, kernel);
      round = epoch.first_round - 1;
    }
    set_value_gradients();
    set_point_gradients();
  }

 private:
  void prepare_pulls(int64_t count, Matrix<T> points, Matrix<T> pulls) {
    device_.map(count, 1, Fill<T>{points.from_channel(inputs_.dimension), 1});
    device_.map(count, inputs_.dimension + 1, Fill<T>{pulls, 0});
  }

  Reuse reuse_of(Epoch epoch) const {
    if (epoch.is_attention) return Reuse::never;
    return this->keeps_ && epoch.last_round == this->full_rounds_ - 1 ? Reuse::kept : Reuse::in_workspace;
  }

  Product<T> pull_product(Matrix<T> others, Matrix<T> pulls, bool wanted) const {
    const int64_t first = wanted ? 0 : inputs_.dimension;
    return {others.from_channel(first), pulls.from_channel(first), inputs_.dimension + 1 - first};
  }

  Product<T> x_value_product(bool wanted) const {
    return {column_factors_.from_channel(inputs_.y_channels), x_value_sums_, wanted ? inputs_.x_channels : 0};
  }

  Product<T> y_value_product(bool wanted) const {
    return {row_factors_, y_value_sums_, wanted ? inputs_.y_channels : 0};
  }

  OutputPairing<T> x_matches() const {
    return {argument(outputs_.x_matches, last_rows_, inputs_.y_channels),
            argument(args_.x_matches_gradient, last_rows_, inputs_.y_channels), inputs_.y_channels};
  }

  void add_pulls(const GibbsKernel<T>& kernel, Matrix<T> row_pulls, int64_t rank,
                 const Product<T>& unweighted) {
    device_.multiply(pull_product(kernel.y, row_pulls, args_.x_gradient),
                     pull_product(kernel.x, y_pulls_, args_.y_gradient),
                     {row_factors_, column_factors_, rank}, unweighted);
  }

  // This is the first epoch reversed, so the columns' sums of S' are the gradient of the potentials before
  // it.
  void reverse_attention(const GibbsKernel<T>& kernel) {
    const int64_t round = inputs_.rounds - 1, channels = inputs_.y_channels;
    const Product<T> to_values = y_value_product(args_.y_values_gradient);
    set_value_factors();
    device_.map(kernel.rows, 1,
                SetAttentionFactors<T>{x_matches(), history(round, Base::kRowScalings), this->row_choice(),
                                       row_factors_.from_channel(channels)});
    device_.map(kernel.columns, 1,
                Copy<T, T>{this->column_scalings_before(round), column_factors_.from_channel(channels)});
    device_.map(kernel.columns, to_values.channels, Fill<T>{to_values.result, 0});
    add_pulls(kernel, inputs_.landmarks ? landmark_pulls_ : x_pulls_, channels + 1, to_values);
    device_.map(kernel.columns, 1,
                Copy<T, double>{y_pulls_.from_channel(kernel.dimension), potential_gradients_});
  }

  void reverse_epoch(Epoch epoch, const GibbsKernel<T>& kernel) {
    int64_t rank = 0;
    if (epoch.last_round == inputs_.rounds - 1) {
      reverse_plans();
      rank = inputs_.x_channels + inputs_.y_channels;
    }
    for (int64_t round = epoch.last_round; round >= epoch.first_round; --round, rank += 2) {
      reverse_round(round, row_factors_.from_channel(rank), column_factors_.from_channel(rank));
    }
    add_pulls(kernel, x_pulls_, rank, {});
  }

  // The value channels' factors: P's, then Q's.
  void set_value_factors() {
    const int64_t round = inputs_.rounds - 1, rows = last_rows_, columns = inputs_.y_count;
    const int64_t x_channels = inputs_.x_channels, y_channels = inputs_.y_channels;
    const Matrix<T> u = history(round, Base::kRowScalings), v = history(round, Base::kColumnScalings);
    const Matrix<T> v_before = this->column_scalings_before(round);
    using Scale = ScalePoints<T, const T>;
    device_.map(rows, y_channels, Scale{x_matches().gradients, u, row_factors_, this->row_choice(), 0});
    device_.map(columns, y_channels,
                Scale{argument(inputs_.y_values, columns, y_channels), v_before, column_factors_});
    device_.map(
        rows, x_channels,
        Scale{argument(inputs_.x_values, rows, x_channels), u, row_factors_.from_channel(y_channels)});
    device_.map(columns, x_channels,
                Scale{argument(args_.y_matches_gradient, columns, x_channels), v,
                      column_factors_.from_channel(y_channels)});
  }

  // Finds the values' sums, and from them the potentials' seeds. The first round starts from constant
  // potentials.
  void reverse_plans() {
    const int64_t round = inputs_.rounds - 1, rows = last_rows_, columns = inputs_.y_count;
    const int64_t x_channels = inputs_.x_channels, y_channels = inputs_.y_channels;
    const Product<T> to_y_values = y_value_product(args_.y_values_gradient || round > 0);
    set_value_factors();
    this->apply_kernel(x_value_product(true), to_y_values);
    const OutputPairing<T> y_matches{argument(outputs_.y_matches, columns, x_channels),
                                     argument(args_.y_matches_gradient, columns, x_channels), x_channels};
    const InputPairing<T> x_values{argument(inputs_.x_values, rows, x_channels), x_value_sums_, x_channels};
    const InputPairing<T> y_values{argument(inputs_.y_values, columns, y_channels), y_value_sums_,
                                   to_y_values.channels};
    device_.map(rows, 1,
                SeedRows<T>{x_matches(), x_values, history(round, Base::kRowScalings), this->row_choice(),
                            row_seeds_});
    device_.map(columns, 1,
                SeedColumns<T>{y_matches, y_values, this->column_scalings_before(round), potential_gradients_,
                               column_seeds_});
  }

  void set_value_gradients() {
    const int64_t round = inputs_.rounds - 1;
    const auto set = [&](Matrix<T> sums, Matrix<T> scalings, T* gradient, int64_t points, int64_t channels) {
      if (gradient)
        device_.map(points, channels,
                    ScalePoints<T, T>{sums, scalings, argument(gradient, points, channels)});
    };
    set(x_value_sums_, history(round, Base::kRowScalings), args_.x_values_gradient, last_rows_,
        inputs_.x_channels);
    set(y_value_sums_, this->column_scalings_before(round), args_.y_values_gradient, inputs_.y_count,
        inputs_.y_channels);
  }

  void reverse_round(int64_t round, Matrix<T> row_factors, Matrix<T> column_factors) {
    const bool seeded = round == inputs_.rounds - 1;
    const Matrix<T> u = history(round, Base::kRowScalings), v = history(round, Base::kColumnScalings);
    const Matrix<T> v_before = this->column_scalings_before(round);
    device_.map(inputs_.y_count, 1, SetColumnFactors<T>{v, v_before, potential_gradients_, column_factors});
    device_.template sweep<SumProduct>(
        column_factors, SetRowFactors<T>{u, seeded ? row_seeds_ : Matrix<double>{}, row_factors},
        SetPotentialGradient<T>{v_before, seeded ? column_seeds_ : Matrix<double>{}, potential_gradients_});
  }

  void set_point_gradients() {
    const int64_t x_count = inputs_.x_count, y_count = inputs_.y_count, dimension = inputs_.dimension;
    if (inputs_.landmarks) {
      device_.map(1, dimension + 1,
                  ScatterLandmarks<T>{this->row_choice(), inputs_.landmark_count, landmark_pulls_, x_pulls_});
    }
    const Pull<T> on_x{this->x_, x_pulls_, frame_.gap, 0, double(!args_.y_gradient), dimension};
    const Pull<T> on_y{this->y_, y_pulls_, frame_.gap, 1, double(!args_.x_gradient), dimension};
    device_.sum(x_count, dimension, on_x, this->x_sums_);
    device_.sum(y_count, dimension, on_y, this->y_sums_);
    device_.map(1, 1,
                FindDilation{this->x_sums_, this->y_sums_, frame_.gap, dimension, this->scaled_mean_cost(),
                             dilation_});
    const auto set = [&](const Pull<T>& pull, T* gradient, int64_t points) {
      if (!gradient) return;
      device_.map(points, dimension,
                  SetPointGradient<T>{pull, frame_.scale, dilation_, 1.0 / points,
                                      argument(gradient, points, dimension)});
    };
    set(on_x, args_.x_gradient, x_count);
    set(on_y, args_.y_gradient, y_count);
  }

  const SoftCorrespondenceBackward<T> args_;
  const Matrix<T> row_factors_, column_factors_, x_value_sums_, y_value_sums_;
  const Matrix<T> x_pulls_, y_pulls_, landmark_pulls_;
  const Matrix<double> row_seeds_, column_seeds_, potential_gradients_, dilation_;
};

}  // namespace meshattn::sinkhorn
