// What the solver asks of a device. It works on a group of problems at once, and offers:
//
//   matrix(arena, points, channels)   workspace, padded as the device's tiles need
//   select(problems)                  how many problems the following calls cover
//   map(points, channels, step)       step(problem, point, channel) for each element
//   sum(points, channels, term, out)  out(problem, 0, channel) = sum over points of term(...), a SumPair
//   load(kernel, reuse)               the GibbsKernel that the next three work on
//   sweep<Ring>(input, row_step, column_step)
//                                     w_i = row_step(problem, i, (M input)_i), then
//                                     column_step(problem, j, (M^T w)_j), with M the ring's stage of the
//                                     kernel
//   attend(to_rows)                   sets the row offsets so that each row peaks at 1, and overwrites the
//   result
//                                     with K operand, in a single pass. The column offsets must be 0.
//   multiply(to_rows, to_columns, weights, unweighted)
//                                     adds M operand and M^T operand to the two results, with M the kernel,
//                                     times the weights if they have a rank. Weights use the kernel up.
//                                     `unweighted` is one more product to the columns, with the bare kernel.
#pragma once

#include "core/arena.h"

namespace meshattn::sinkhorn {

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t problem_stride = 0, point_stride = 0;

  MESHATTN_INLINE T& operator()(int64_t problem, int64_t point = 0, int64_t channel = 0) const {
    return data[problem * problem_stride + point * point_stride + channel];
  }

  MESHATTN_INLINE Matrix from_channel(int64_t channel) const {
    return {data + channel, problem_stride, point_stride};
  }

  // A vector that was left out reads as zeros.
  MESHATTN_INLINE T or_zero(int64_t problem, int64_t point) const {
    return data ? (*this)(problem, point) : T(0);
  }
};

struct SumPair {
  double first, second;

  MESHATTN_INLINE void operator+=(SumPair other) { first += other.first, second += other.second; }
};

// K_ij = 2^(L_ij + row_offset_i + column_offset_j), with logits L_ij = x_i . y_j + bias_j.
template <class T>
struct GibbsKernel {
  Matrix<T> x, y, bias, row_offsets, column_offsets;
  int64_t rows, columns, dimension;
  T* kept;
};

// Where a device may hold the tiles of a kernel between calls.
enum class Reuse {
  never,
  in_workspace,
  keep,  // in `kept`, for the backward pass
  kept   // where the forward pass left them
};

// Logits are summed in runs of this many dimensions, which loses fewer digits than one long sum. A single run
// starts from the bias: that is about minus half of the dot products that matter, so partial sums stay small.
constexpr int kRunLength = 16;

// The order is fixed. The offsets are maxima of these very sums, so no rounding can make the result exceed 1.
template <class V>
MESHATTN_INLINE V kernel_entry(V logit, V row_offset, V column_offset) {
  return power_of_two((logit + row_offset) + column_offset);
}

// The matrix left right^T, which multiplies the kernel element by element.
template <class T>
struct Weights {
  Matrix<T> left, right;
  int64_t rank = 0;
};

template <class T>
struct Product {
  Matrix<T> operand, result;
  int64_t channels = 0;
};

// A tile passes through these in order. The stored variant keeps the last one reached.
enum class Stage { empty, logits, kernel, weighted };

// The two kinds of matrix-vector product: largest sum over the logits, and sum of products over the kernel.
struct MaxPlus {
  static constexpr Stage stage = Stage::logits;
  static constexpr double identity = -kInfinity<double>;

  template <class V>
  static MESHATTN_INLINE V merge(V a, V b) {
    return larger(a, b);
  }

  template <class V>
  static MESHATTN_INLINE V include(V entry, V input, V total) {
    return larger(entry + input, total);
  }
};

struct SumProduct {
  static constexpr Stage stage = Stage::kernel;
  static constexpr double identity = 0;

  template <class V>
  static MESHATTN_INLINE V merge(V a, V b) {
    return a + b;
  }

  template <class V>
  static MESHATTN_INLINE V include(V entry, V input, V total) {
    return multiply_add(entry, input, total);
  }
};

// What a device must make room for.
struct Capacity {
  int64_t problems, rows, columns, dimension, rank;
  int64_t column_channels;  // of one call's products to the columns
  bool holds_tiles;         // whether any kernel is loaded with Reuse::in_workspace
  bool works_on_rows;       // whether there is any sweep or attend
};

}  // namespace meshattn::sinkhorn
