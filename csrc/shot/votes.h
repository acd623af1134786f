// What one neighbour adds to the histogram. Its channel is 44 sector + 22 shell + 11 hemisphere + bin.
#pragma once

#include "shot/frame.h"

namespace meshattn::shot {

constexpr int kBins = 11, kSectors = 8;
constexpr int kHemisphereStep = kBins, kShellStep = 2 * kBins, kSectorStep = 4 * kBins;

// One for the neighbour's own channel, then one for the adjacent channel on each of the four axes.
constexpr int kVotes = 5;

template <class V>
struct Votes {
  V channels[kVotes];  // whole numbers
  V weights[kVotes];   // from 0 to 4
};

template <class T, class V>
MESHATTN_INLINE V nearest_whole(V value) {
  constexpr T kUnitSpacing = sizeof(T) == 4 ? 0x1.8p23 : 0x1.8p52;
  return (value + kUnitSpacing) - kUnitSpacing;
}

// The angle of (run, rise), neither negative, in eighths of a turn. It is 0 at the origin.
template <class T, class V>
MESHATTN_INLINE V eighths(V rise, V run) {
  // Measured from the nearest multiple of 45 degrees, the arctangent's series reaches T's precision.
  constexpr int kTerms = sizeof(T) == 4 ? 8 : 20;
  constexpr T kTangentOfSixteenth = T(0.41421356237309505), kEighthsPerRadian = T(1.2732395447351627);
  const V low = smaller(rise, run), high = larger(rise, run);
  const auto is_diagonal = low > high * kTangentOfSixteenth;
  const V tangent = (is_diagonal ? low - high : low) / (is_diagonal ? low + high
                                                        : high > 0  ? high
                                                                    : high + 1);
  const V square = -tangent * tangent;
  V series = {};
  MESHATTN_UNROLL
  for (int term = kTerms - 1; term >= 0; --term)
    series = multiply_add(series, square, V{} + kEighthsPerRadian / T(2 * term + 1));
  const V angle = is_diagonal ? tangent * series + 1 : tangent * series;
  return rise > run ? 2 - angle : angle;
}

template <class T, class V>
MESHATTN_INLINE Votes<V> votes_of(const Neighbour<V>& neighbour, const Frame<T>& frame) {
  constexpr T kHalf = 0.5;
  const V zero = {}, one = zero + 1;
  const V x = component(neighbour.offset, frame.x), y = component(neighbour.offset, frame.y),
          z = component(neighbour.offset, frame.z);
  const V from_axis = square_root(x * x + y * y);
  const V distance = square_root(neighbour.offset.dot(neighbour.offset));

  // On each axis: the cell, and the way from its centre to the neighbour in cell widths.
  const V slant = (larger(smaller(neighbour.normal.dot(frame.z), one), -one) + 1) * T(kBins / 2);
  const V bin = nearest_whole<T>(slant), past_bin = slant - bin;

  const V acute = eighths<T>(magnitude(y), magnitude(x)), from_x = x < 0 ? 4 - acute : acute;
  const V azimuth = y < 0 ? 4 - from_x : from_x < 4 ? 4 + from_x : zero;
  const V rounded = nearest_whole<T>(azimuth);
  const V sector = smaller(rounded > azimuth ? rounded - 1 : rounded, zero + T(kSectors - 1));
  const V past_sector = azimuth - sector - kHalf;

  // These two axes have two cells each, and count towards the wall between them.
  const auto is_outer = distance > kHalf, is_upper = z > 0;
  const V past_shell = kHalf - magnitude(2 * distance - 1);
  const V past_hemisphere = kHalf - kHalf * eighths<T>(magnitude(z), from_axis);

  const V shell_step = zero + T(kShellStep), hemisphere_step = zero + T(kHemisphereStep);
  const V own =
      sector * T(kSectorStep) + (is_outer ? shell_step : zero) + (is_upper ? hemisphere_step : zero) + bin;
  const V turned = past_sector < 0 ? own - T(kSectorStep) : own + T(kSectorStep);
  constexpr T kTurn = kSectors * kSectorStep;
  const V sideways = from_axis > 0 ? magnitude(past_sector) : zero;
  return {{own,
           past_bin < 0   ? own - 1
           : past_bin > 0 ? own + 1
                          : own,
           turned < 0       ? turned + kTurn
           : turned < kTurn ? turned
                            : turned - kTurn,
           is_outer ? own - shell_step : own + shell_step,
           is_upper ? own - hemisphere_step : own + hemisphere_step},
          {3 - magnitude(past_bin) - magnitude(past_shell) - magnitude(past_hemisphere) +
               (from_axis > 0 ? 1 - sideways : zero),
           magnitude(past_bin), sideways, larger(past_shell, zero), larger(past_hemisphere, zero)}};
}

}  // namespace meshattn::shot
