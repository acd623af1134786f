// The forward pass's work on single points and channels, shared by the CPU and CUDA kernels.
#pragma once

#include "soft_correspondence/device.h"

namespace meshattn::sinkhorn {

// The sum of term(channel), in several chains so that no addition waits for the one before it.
template <class Term>
MESHATTN_INLINE double sum_over_channels(int64_t channels, Term term) {
  constexpr int kChains = 8;
  double total = 0;
  int64_t channel = 0;
  if (channels >= 2 * kChains) {
    double chains[kChains] = {};
    for (; channel + kChains <= channels; channel += kChains) {
      for (int chain = 0; chain < kChains; ++chain) chains[chain] += term(channel + chain);
    }
    for (double chain : chains) total += chain;
  }
  for (; channel < channels; ++channel) total += term(channel);
  return total;
}

// Each set is centred on its own mean, and both are scaled so that their dot products are base-2 logits.
struct Frame {
  Matrix<double> x_mean, y_mean;
  Matrix<double> gap;  // x_mean - y_mean, scaled
  Matrix<double> scale;
};

// Taken about the first point, so that a far origin costs no digits and equal points have no variance at all.
template <class T>
struct MomentTerm {
  Matrix<const T> points;

  MESHATTN_INLINE SumPair operator()(int64_t problem, int64_t point, int64_t channel) const {
    const double offset = double(points(problem, point, channel)) - double(points(problem, 0, channel));
    return {offset, offset * offset};
  }
};

template <class T>
struct FindFrame {
  Matrix<const T> x, y;
  Matrix<SumPair> x_moments, y_moments;
  Frame frame;
  int64_t x_count, y_count, dimension;
  double scaled_mean_cost;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t, int64_t) const {
    const double x_share = 1.0 / x_count, y_share = 1.0 / y_count;
    double mean_cost = 0;
    for (int64_t channel = 0; channel < dimension; ++channel) {
      const SumPair of_x = x_moments(problem, 0, channel), of_y = y_moments(problem, 0, channel);
      const double x_shift = of_x.first * x_share, y_shift = of_y.first * y_share;
      const double x_mean = x(problem, 0, channel) + x_shift, y_mean = y(problem, 0, channel) + y_shift;
      const double gap = x_mean - y_mean;
      frame.x_mean(problem, 0, channel) = x_mean;
      frame.y_mean(problem, 0, channel) = y_mean;
      frame.gap(problem, 0, channel) = gap;
      mean_cost += (of_x.second * x_share - x_shift * x_shift) + (of_y.second * y_share - y_shift * y_shift) +
                   gap * gap;
    }
    const double scale = mean_cost == 0 ? 0 : sqrt(scaled_mean_cost) / sqrt(mean_cost);
    frame.scale(problem) = scale;
    for (int64_t channel = 0; channel < dimension; ++channel) frame.gap(problem, 0, channel) *= scale;
  }
};

template <class T>
struct Normalize {
  Matrix<const T> points;
  Matrix<double> mean, scale;
  Matrix<T> normalized;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t point, int64_t channel) const {
    normalized(problem, point, channel) =
        T((points(problem, point, channel) - mean(problem, 0, channel)) * scale(problem));
  }
};

// The rows that the last round works on: the landmarks, or without them every point.
struct RowChoice {
  Matrix<const int64_t> landmarks;
  int64_t x_count;

  MESHATTN_INLINE bool is_valid(int64_t problem, int64_t row) const {
    return !landmarks.data || uint64_t(landmarks(problem, row)) < uint64_t(x_count);
  }
};

template <class T>
struct GatherLandmarks {
  RowChoice choice;
  Matrix<T> points, gathered;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t row, int64_t channel) const {
    const int64_t point = choice.is_valid(problem, row) ? choice.landmarks(problem, row) : 0;
    gathered(problem, row, channel) = points(problem, point, channel);
  }
};

// Splits a column's potential into the kernel's bias, an excess, and a scaling that makes up for their
// rounding.
//
// An outlier's potential would swamp the digits of its logits, which its column step needs. What passes
// `largest_bias` is therefore left out of them, and goes to the scaling once the offsets are known.
template <class T>
struct EpochStart {
  Matrix<T> bias, excess, scalings;
  double largest_bias;

  MESHATTN_INLINE void set(int64_t problem, int64_t column, double potential) const {
    constexpr double kLimit = 0.0625;  // passed only by logits in the millions, which have no digits to save
    constexpr double kLargestSplit = 1 << 14;  // past it, rounding could move a row's peak far from 1
    const bool splits = fabs(potential) > largest_bias && fabs(potential) < kLargestSplit;
    const T kept = T(splits ? copysign(largest_bias, potential) : potential);
    const T left_out = splits ? T(potential - kept) : T(0);
    bias(problem, column) = kept;
    excess(problem, column) = left_out;
    scalings(problem, column) =
        power_of_two(T(smaller(larger(potential - kept - left_out, -kLimit), kLimit)));
  }
};

// Of -|x_i + gap - y_j|^2 / 2, the part that depends on j alone. The first row step cancels the part in i.
template <class T>
struct StartFirstEpoch {
  Matrix<T> y;
  Matrix<double> gap;
  int64_t dimension;
  EpochStart<T> start;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t column, int64_t) const {
    const double potential = sum_over_channels(dimension, [&](int64_t channel) {
      const double coordinate = y(problem, column, channel);
      return coordinate * (gap(problem, 0, channel) - 0.5 * coordinate);
    });
    start.set(problem, column, potential);
  }
};

template <class T>
struct StartNextEpoch {
  Matrix<T> bias, offsets, scalings;  // where the previous epoch ended
  EpochStart<T> start;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t column, int64_t) const {
    const double absorbed = double(bias(problem, column)) + double(offsets(problem, column));
    start.set(problem, column, absorbed + log2(double(scalings(problem, column))));
  }
};

template <class T>
struct SetRowOffset {
  Matrix<T> offsets;

  MESHATTN_INLINE T operator()(int64_t problem, int64_t row, double largest) const {
    return offsets(problem, row) = T(-largest);
  }
};

// The scaling may underflow. It then belongs to a column that is far from the best of every row.
template <class T>
struct SetColumnOffset {
  Matrix<T> offsets, scalings;  // the offsets hold the excess until now

  MESHATTN_INLINE T operator()(int64_t problem, int64_t column, double largest) const {
    scalings(problem, column) *= power_of_two(T(largest + offsets(problem, column)));
    return offsets(problem, column) = T(-largest);
  }
};

template <class T>
struct SetScaling {
  Matrix<T> scalings;

  MESHATTN_INLINE T operator()(int64_t problem, int64_t point, double total) const {
    return scalings(problem, point) = T(1 / total);
  }
};

template <class T>
struct Invert {
  Matrix<T> totals, scalings;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t point, int64_t) const {
    scalings(problem, point) = 1 / totals(problem, point);
  }
};

template <class Source, class Target>
struct Copy {
  Matrix<Source> source;
  Matrix<Target> target;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t point, int64_t channel) const {
    target(problem, point, channel) = source(problem, point, channel);
  }
};

template <class T>
struct Fill {
  Matrix<T> target;
  T value;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t point, int64_t channel) const {
    target(problem, point, channel) = value;
  }
};

// Rows that are not valid become `otherwise`.
template <class T, class Source>
struct ScalePoints {
  Matrix<Source> source;
  Matrix<T> scalings, target;
  RowChoice choice = {};
  T otherwise = 0;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t point, int64_t channel) const {
    const T scaled = source(problem, point, channel) * scalings(problem, point);
    target(problem, point, channel) = choice.is_valid(problem, point) ? scaled : otherwise;
  }
};

}  // namespace meshattn::sinkhorn
