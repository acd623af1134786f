// Sinkhorn's soft correspondence between two embedded point sets, applied to values, and its exact gradient.
//
// With S = -|x_i - y_j|^2 / (2 sigma^2 mu), mu the mean squared distance and g = 0, each round sets
// f_i = -logsumexp_j(S_ij + g_j) and then g_j = -logsumexp_i(S_ij + f_i). P is exp(S + f + g) after the last
// row step, and Q its transpose after the last column step. Where mu is 0, so is S.
//
// With `landmarks`, only those rows of P are applied and x_channels is 0. A landmark out of range gives a row
// of NaN and takes no part in the gradient. Below, `rows` is landmark_count with them and x_count without.
#pragma once

#include "core/kernel.h"

namespace meshattn {

// The CPU's tile of the S x T matrix.
constexpr int kSinkhornTileRows = 48, kSinkhornTileColumns = 96;

template <class T>
struct SinkhornInputs {
  const T* x;                // (batch, x_count, dimension)
  const T* y;                // (batch, y_count, dimension)
  const T* x_values;         // (batch, x_count, x_channels)
  const T* y_values;         // (batch, y_count, y_channels)
  const int64_t* landmarks;  // (batch, landmark_count), or null with landmark_count 0
  int64_t batch, x_count, y_count, dimension, x_channels, y_channels, landmark_count;
  int64_t rounds;  // at least 1, like batch, x_count, y_count and rows
  double sigma;
};

template <class T>
struct SinkhornOutputs {
  T* x_matches;  // (batch, rows, y_channels): P y_values
  T* y_matches;  // (batch, y_count, x_channels): Q x_values
  T* history;    // (batch, rounds, 2 (x_count + landmark_count) + 4 y_count), laid out by each path
  T* kept;  // null, or (batch, x_count, y_count) in whole tiles: spares the CPU's backward pass the matrix
};

template <class T>
struct SoftCorrespondence {
  static constexpr const char* name = "soft_correspondence";
  static constexpr const char* cpu_variants = "stored streamed";
  static constexpr const char* cuda_variants = "fused stored streamed";

  SinkhornInputs<T> inputs;
  SinkhornOutputs<T> outputs;
};

template <class T>
struct SoftCorrespondenceBackward {
  static constexpr const char* name = "soft_correspondence_backward";
  static constexpr const char* cpu_variants = "stored streamed";
  static constexpr const char* cuda_variants = "fused stored streamed";

  SinkhornInputs<T> inputs;
  SinkhornOutputs<T> outputs;  // of the forward pass on the same target; only read
  const T* x_matches_gradient;
  const T* y_matches_gradient;
  T* x_gradient;  // each of these four is null if it is not wanted
  T* y_gradient;
  T* x_values_gradient;
  T* y_values_gradient;
};

}  // namespace meshattn
