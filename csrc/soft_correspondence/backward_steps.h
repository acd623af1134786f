// The backward pass's work on single points and channels, shared by the CPU and CUDA kernels.
#pragma once

#include "soft_correspondence/forward_steps.h"

namespace meshattn::sinkhorn {

// The dot product of an array's row with the same row of its gradient.
template <class Values, class Gradients>
struct Pairing {
  Matrix<Values> values;
  Matrix<Gradients> gradients;
  int64_t channels;

  MESHATTN_INLINE double operator()(int64_t problem, int64_t point) const {
    return sum_over_channels(channels, [&](int64_t channel) {
      return double(values(problem, point, channel)) * double(gradients(problem, point, channel));
    });
  }
};

template <class T>
using OutputPairing = Pairing<T, const T>;
template <class T>
using InputPairing = Pairing<const T, T>;  // with the gradient before its point's scaling

// The plans are exponential in the potentials, so these pairings are the potentials' direct gradients.
template <class T>
struct SeedRows {
  OutputPairing<T> matches;
  InputPairing<T> values;
  Matrix<T> scalings;
  RowChoice choice;
  Matrix<double> seeds;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t row, int64_t) const {
    const double seed = matches(problem, row) + scalings(problem, row) * values(problem, row);
    seeds(problem, row) = choice.is_valid(problem, row) ? seed : 0;
  }
};

template <class T>
struct SeedColumns {
  OutputPairing<T> matches;
  InputPairing<T> values;
  Matrix<T> scalings_before;
  Matrix<double> potential_gradients, seeds_before;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t column, int64_t) const {
    potential_gradients(problem, column) = matches(problem, column);
    seeds_before(problem, column) = scalings_before(problem, column) * values(problem, column);
  }
};

// Attention has no column step, so its one pair of factors needs no sweep.
template <class T>
struct SetAttentionFactors {
  OutputPairing<T> matches;
  Matrix<T> scalings;
  RowChoice choice;
  Matrix<T> factors;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t row, int64_t) const {
    factors(problem, row) =
        choice.is_valid(problem, row) ? T(-scalings(problem, row) * matches(problem, row)) : 0;
  }
};

// A round adds -K * (u (v g')^T + (u f') v_before^T) to the logits' gradient, with f' and g' the gradients of
// its potentials. The next three steps find f' and the g' before it, and write those two pairs of factors.
template <class T>
struct SetColumnFactors {
  Matrix<T> scalings, scalings_before;
  Matrix<double> potential_gradients;
  Matrix<T> factors;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t column, int64_t) const {
    factors(problem, column, 0) = T(-scalings(problem, column) * potential_gradients(problem, column));
    factors(problem, column, 1) = -scalings_before(problem, column);
  }
};

template <class T>
struct SetRowFactors {
  Matrix<T> scalings;
  Matrix<double> seeds;
  Matrix<T> factors;

  MESHATTN_INLINE T operator()(int64_t problem, int64_t row, double total) const {
    const T scaling = factors(problem, row, 0) = scalings(problem, row);
    return factors(problem, row, 1) = T(scaling * (seeds.or_zero(problem, row) + scaling * total));
  }
};

template <class T>
struct SetPotentialGradient {
  Matrix<T> scalings_before;
  Matrix<double> seeds, potential_gradients;

  MESHATTN_INLINE T operator()(int64_t problem, int64_t column, double total) const {
    const double gradient = seeds.or_zero(problem, column) - scalings_before(problem, column) * total;
    return T(potential_gradients(problem, column) = gradient);
  }
};

// Landmarks may repeat, so one thread adds all of a channel, in order.
template <class T>
struct ScatterLandmarks {
  RowChoice choice;
  int64_t count;
  Matrix<T> gathered, points;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t, int64_t channel) const {
    for (int64_t row = 0; row < count; ++row) {
      if (!choice.is_valid(problem, row)) continue;
      points(problem, choice.landmarks(problem, row), channel) += gathered(problem, row, channel);
    }
  }
};

// One set's gradient at a fixed mean cost, in the normalised frame: the sum of S'_ij (other_j - own_i).
//
// A row of S' sums to zero, so x needs no gap. Its computed sum is still used, as that cancels the rounding
// errors of the large entries, which belong to near points.
//
// A set whose gradient is not wanted gets only the spare channel. What its pulls then lack of the mean cost's
// gradient is symmetric in the two sets, so the other one makes up for it.
template <class T>
struct Pull {
  Matrix<T> points;
  Matrix<T> sums;  // S' times the other set's points, with S' times ones in the spare channel
  Matrix<double> gap;
  double gap_share;    // 0 for x and 1 for y
  double other_share;  // 1 if the other set has only the spare channel, or else 0
  int64_t dimension;

  MESHATTN_INLINE double at(int64_t problem, int64_t point, int64_t channel) const {
    const double own = points(problem, point, channel) - gap_share * gap(problem, 0, channel);
    return sums(problem, point, channel) - own * sums(problem, point, dimension);
  }

  MESHATTN_INLINE SumPair operator()(int64_t problem, int64_t point, int64_t channel) const {
    const double pull = at(problem, point, channel);
    const double of_other = sums(problem, point, channel) +
                            gap_share * gap(problem, 0, channel) * sums(problem, point, dimension);
    return {pull, (pull + other_share * of_other) * points(problem, point, channel)};
  }
};

// The logits are quadratic in the points, so the mean cost's gradient follows from the pulls (Euler).
struct FindDilation {
  Matrix<SumPair> x_sums, y_sums;
  Matrix<double> gap;
  int64_t dimension;
  double scaled_mean_cost;
  Matrix<double> dilation;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t, int64_t) const {
    double total = 0;
    for (int64_t channel = 0; channel < dimension; ++channel) {
      const SumPair of_x = x_sums(problem, 0, channel);
      total += of_x.first * gap(problem, 0, channel) + of_x.second + y_sums(problem, 0, channel).second;
    }
    dilation(problem) = total / scaled_mean_cost;
  }
};

template <class T>
struct SetPointGradient {
  Pull<T> pull;
  Matrix<double> scale, dilation;
  double share;  // of one point in its set's mean
  Matrix<T> gradient;

  MESHATTN_INLINE void operator()(int64_t problem, int64_t point, int64_t channel) const {
    const double from_other_mean =
        pull.points(problem, point, channel) + (1 - 2 * pull.gap_share) * pull.gap(problem, 0, channel);
    const double total = pull.at(problem, point, channel) - dilation(problem) * share * from_other_mean;
    gradient(problem, point, channel) = T(kLn2<double> * scale(problem) * total);
  }
};

}  // namespace meshattn::sinkhorn
