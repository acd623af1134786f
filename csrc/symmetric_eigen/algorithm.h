// Cyclic Jacobi rotations in double precision, one thread per matrix.
#pragma once

#include "core/portable_launch.h"
#include "symmetric_eigen/symmetric_eigen.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

constexpr int kJacobiSweepCount = 6;

template <int size>
MESHATTN_DEVICE void rotate_columns(double (&matrix)[size][size], int p, int q, double cosine, double sine) {
  MESHATTN_UNROLL
  for (int row = 0; row < size; ++row) {
    const double first = matrix[row][p], second = matrix[row][q];
    matrix[row][p] = cosine * first - sine * second;
    matrix[row][q] = sine * first + cosine * second;
  }
}

template <int size>
MESHATTN_DEVICE void decompose_matrix(int64_t, int32_t item, SymmetricEigen args) {
  double matrix[size][size], vectors[size][size];
  MESHATTN_UNROLL
  for (int entry = 0; entry < size * size; ++entry) {
    matrix[entry / size][entry % size] = args.matrices[int64_t(item) * size * size + entry];
    vectors[entry / size][entry % size] = entry / size == entry % size;
  }
  for (int sweep = 0; sweep < kJacobiSweepCount; ++sweep) {
    MESHATTN_UNROLL
    for (int pair = 0; pair < size * size; ++pair) {
      const int p = pair / size, q = pair % size;
      const double difference = matrix[q][q] - matrix[p][p], twice = 2 * matrix[p][q];
      if (p >= q || fabs(twice) <= 1e-12 * (fabs(matrix[p][p]) + fabs(matrix[q][q]))) continue;
      const double tangent =
          twice / (difference + copysign(sqrt(difference * difference + twice * twice), difference));
      const double cosine = 1 / sqrt(1 + tangent * tangent), sine = tangent * cosine;
      rotate_columns(vectors, p, q, cosine, sine);
      rotate_columns(matrix, p, q, cosine, sine);
      MESHATTN_UNROLL
      for (int column = 0; column < size; ++column) {
        const double first = matrix[p][column], second = matrix[q][column];
        matrix[p][column] = cosine * first - sine * second;
        matrix[q][column] = sine * first + cosine * second;
      }
    }
  }
  double trace = 0;
  MESHATTN_UNROLL
  for (int index = 0; index < size; ++index) trace += matrix[index][index];
  const bool is_finite = fabs(trace) < kInfinity<double>;
  MESHATTN_UNROLL
  for (int column = 0; column < size; ++column) {
    const double value = matrix[column][column];
    int rank = 0;
    MESHATTN_UNROLL
    for (int other = 0; other < size; ++other) {
      rank += matrix[other][other] < value || (matrix[other][other] == value && other < column);
    }
    if (!is_finite) rank = column;
    args.eigenvalues[int64_t(item) * size + rank] = is_finite ? float(value) : NAN;
    MESHATTN_UNROLL
    for (int row = 0; row < size; ++row) {
      args.eigenvectors[(int64_t(item) * size + row) * size + rank] =
          is_finite ? float(vectors[row][column]) : NAN;
    }
  }
}

static void run(const SymmetricEigen& args, const Context& context) {
  if (args.size == 3) return launch_elements<decompose_matrix<3>>(1, args.batch, context, args);
  launch_elements<decompose_matrix<4>>(1, args.batch, context, args);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
