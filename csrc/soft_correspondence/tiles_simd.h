// Register-blocked SIMD work on one tile of the kernel, which is row-major and fits the first-level cache.
//
// Blocks are computed whole. What they read and write past an edge is padding, and never reaches a result:
// every sum runs over its exact length, except along a tile's rows, which are padded with neutral entries.
#pragma once

#include "core/block.h"
#include "soft_correspondence/device.h"
#include "soft_correspondence/soft_correspondence.h"

namespace meshattn::MESHATTN_TARGET {

constexpr int kTileRows = kSinkhornTileRows, kTileColumns = kSinkhornTileColumns;
constexpr int kTileSize = kTileRows * kTileColumns;

// Channels that do not fill a vector, or a block, are taken this many at a time.
constexpr int kFewChannels = 4;

#define MESHATTN_UNROLLED _Pragma("GCC unroll 12")

// Fetches a tile to the second-level cache a few lines at a time, so that the wait hides behind other work.
class Lookahead {
  static constexpr int kLineBytes = 64;
  const char *next_, *end_;
  int step_bytes_;

 public:
  // A null tile is not fetched.
  template <class T>
  Lookahead(const T* tile, int steps)
      : next_(reinterpret_cast<const char*>(tile)),
        end_(tile ? next_ + kTileSize * sizeof(T) : next_),
        step_bytes_(ceil_divide(kTileSize * sizeof(T) / kLineBytes, steps) * kLineBytes) {}

  MESHATTN_INLINE void step() {
    for (const char* end = next_ + smaller<int64_t>(step_bytes_, end_ - next_); next_ < end;
         next_ += kLineBytes) {
      __builtin_prefetch(next_, 0, 2);
    }
  }
};

// A tile's extent, with one operand's rows as they lie and the other's packed by pack_columns.
template <class T>
struct TileOperands {
  const T* rows;
  int64_t row_stride;
  const T* packed_columns;
  int64_t depth;
  int row_count, column_count;
};

template <class T>
__attribute__((noinline)) void compute_logits(T* tile, const TileOperands<T> in, const T* bias,
                                              const T* upcoming) {
  Lookahead lookahead(upcoming, kTileSize / (kBlockRows * kBlockColumns<T>));
  // Each run ends in a trip through memory. Long sums have digits to spare for fewer of them.
  const int64_t run_length =
      in.depth > 4 * sinkhorn::kRunLength ? 2 * sinkhorn::kRunLength : sinkhorn::kRunLength;
  for (int left = 0; left < in.column_count; left += kBlockColumns<T>) {
    const T* columns = in.packed_columns + left;
    for (int top = 0; top < in.row_count; top += kBlockRows) {
      const T* rows = in.rows + top * in.row_stride;
      T* target = tile + top * kTileColumns + left;
      lookahead.step();
      Block<T> block;
      if (in.depth <= run_length) {
        block.for_each([&](Vector<T>& sum, int, int column) { sum = load(bias + left + column); });
        block.add_products(rows, in.row_stride, 1, columns, kTileColumns, in.depth);
        block.for_each(
            [&](Vector<T>& sum, int row, int column) { store(target + row * kTileColumns + column, sum); });
        continue;
      }
      const auto add_run = [&](int64_t k, const T* base, int base_stride) __attribute__((always_inline)) {
        block.clear();
        block.add_products(rows + k, in.row_stride, 1, columns + k * kTileColumns, kTileColumns,
                           smaller(in.depth - k, run_length));
        block.for_each([&](Vector<T>& sum, int row, int column) {
          store(target + row * kTileColumns + column, sum + load(base + row * base_stride + column));
        });
      };
      add_run(0, bias + left, 0);
      for (int64_t k = run_length; k < in.depth; k += run_length) add_run(k, target, kTileColumns);
    }
  }
}

template <class T>
void clear_padding(T* tile, int rows, int columns) {
  for (int row = columns == kTileColumns ? rows : 0; row < kTileRows; ++row) {
    for (int column = row < rows ? columns : 0; column < kTileColumns; ++column)
      tile[row * kTileColumns + column] = 0;
  }
}

template <class T>
__attribute__((noinline)) void exponentiate(T* tile, int rows, int columns, const T* row_offsets,
                                            const T* column_offsets) {
  for (int row = 0; row < rows; ++row, tile += kTileColumns) {
    const Vector<T> row_offset = splat(row_offsets[row]);
    for (int column = 0; column < columns; column += kLanes<T>) {
      store(tile + column,
            sinkhorn::kernel_entry(load(tile + column), row_offset, load(column_offsets + column)));
    }
  }
}

// `weighted` may be the tile itself.
template <class T>
__attribute__((noinline)) void apply_weights(const T* tile, const TileOperands<T> in, T* weighted) {
  for (int top = 0; top < in.row_count; top += kBlockRows) {
    for (int left = 0; left < in.column_count; left += kBlockColumns<T>) {
      Block<T> block;
      block.clear();
      block.add_products(in.rows + top * in.row_stride, in.row_stride, 1, in.packed_columns + left,
                         kTileColumns, in.depth);
      block.for_each([&](Vector<T>& sum, int row, int column) {
        const int entry = (top + row) * kTileColumns + left + column;
        store(weighted + entry, sum * load(tile + entry));
      });
    }
  }
}

// Adds a block's products, summed from zero, to `result`.
template <int kVectors, int kRows, class T>
MESHATTN_INLINE void add_block(const T* scalars, int64_t row_stride, int64_t step, const T* vectors,
                               int64_t vector_step, int depth, T* result, int64_t result_stride) {
  Block<T, kVectors, kRows> block;
  block.clear();
  block.add_products(scalars, row_stride, step, vectors, vector_step, depth);
  block.for_each([&](Vector<T>& sum, int row, int column) {
    T* entry = result + row * result_stride + column;
    store(entry, sum + load(entry));
  });
}

// Adds the tile times the operand to the result, with channels along the vectors.
template <class T>
__attribute__((noinline)) void multiply_to_rows(const T* tile, int rows, int columns, const T* operand,
                                                int64_t operand_stride, int64_t channels, T* result,
                                                int64_t result_stride) {
  for (int64_t channel = 0; channel < channels; channel += kBlockColumns<T>) {
    for (int top = 0; top < rows; top += kBlockRows) {
      const T* entries = tile + top * kTileColumns;
      T* sums = result + top * result_stride + channel;
      if (channels - channel > kLanes<T>) {
        add_block<2, kBlockRows>(entries, kTileColumns, 1, operand + channel, operand_stride, columns, sums,
                                 result_stride);
      } else {
        add_block<1, kBlockRows>(entries, kTileColumns, 1, operand + channel, operand_stride, columns, sums,
                                 result_stride);
      }
    }
  }
}

// The same for kFewChannels packed channels, with columns along the vectors. The caller sums the lanes.
template <class T>
__attribute__((noinline)) void multiply_few_to_rows(const T* tile, int rows, int columns, const T* packed,
                                                    bool is_first, T* lane_sums) {
  constexpr int kRows = kBlockRows / 2, kRowSize = kFewChannels * kLanes<T>;
  for (int top = 0; top < rows; top += kRows) {
    Block<T, kFewChannels, kRows> block;
    block.clear();
    for (int left = 0; left < columns; left += kLanes<T>) {
      block.for_each([&](Vector<T>& sum, int row, int offset) {
        const Vector<T> operand = load(packed + offset / kLanes<T> * kTileColumns + left);
        sum = multiply_add(load(tile + (top + row) * kTileColumns + left), operand, sum);
      });
    }
    block.for_each([&](Vector<T>& sum, int row, int offset) {
      T* entry = lane_sums + (top + row) * kRowSize + offset;
      store(entry, is_first ? sum : sum + load(entry));
    });
  }
}

// Adds the tile's transpose times the operand to sums that are packed, so that no lane idles.
template <class T>
__attribute__((noinline)) void multiply_to_columns(const T* tile, int rows, int columns, const T* operand,
                                                   int64_t stride, int64_t channels, T* packed_sums,
                                                   const T* upcoming) {
  Lookahead lookahead(upcoming, ceil_divide(channels, kBlockRows) * (kTileColumns / kBlockColumns<T>));
  for (int64_t channel = 0; channel < channels;) {
    const bool is_whole = channels - channel >= kBlockRows;
    for (int left = 0; left < columns; left += kBlockColumns<T>) {
      T* sums = packed_sums + channel * kTileColumns + left;
      lookahead.step();
      if (is_whole) {
        add_block<2, kBlockRows>(operand + channel, 1, stride, tile + left, kTileColumns, rows, sums,
                                 kTileColumns);
      } else {
        add_block<2, kFewChannels>(operand + channel, 1, stride, tile + left, kTileColumns, rows, sums,
                                   kTileColumns);
      }
    }
    channel += is_whole ? kBlockRows : kFewChannels;
  }
}

// Merges each row's product with `input` into that row's vector of totals.
template <class Ring, class T>
MESHATTN_INLINE void reduce_rows(const T* tile, int rows, int columns, const T* input, Vector<T>* totals) {
  const auto reduce = [&](int width) __attribute__((always_inline)) {
    for (int row = 0; row < rows; ++row) {
      Vector<T> total = splat(T(Ring::identity));
      MESHATTN_UNROLLED for (int column = 0; column < width; column += kLanes<T>) {
        total = Ring::include(load(tile + row * kTileColumns + column), load(input + column), total);
      }
      totals[row] = Ring::merge(total, totals[row]);
    }
  };
  // A whole tile has a constant width, which keeps the input in registers.
  columns == kTileColumns ? reduce(kTileColumns) : reduce(columns);
}

// Merges each column's product with `input` into its total.
template <class Ring, class T>
MESHATTN_INLINE void reduce_columns(const T* tile, int rows, int columns, const T* input, double* merged) {
  constexpr int kVectors = kLanes<T> > 8 ? kTileColumns / kLanes<T> : 12;
  alignas(64) T results[kTileColumns];
  for (int left = 0; left < columns; left += kVectors * kLanes<T>) {
    Vector<T> totals[kVectors];
    MESHATTN_UNROLLED for (int part = 0; part < kVectors; ++part) totals[part] = splat(T(Ring::identity));
    for (int row = 0; row < rows; ++row) {
      const T* entries = tile + row * kTileColumns + left;
      MESHATTN_UNROLLED for (int part = 0; part < kVectors; ++part) {
        totals[part] = Ring::include(load(entries + part * kLanes<T>), splat(input[row]), totals[part]);
      }
    }
    MESHATTN_UNROLLED for (int part = 0; part < kVectors; ++part) {
      store(results + left + part * kLanes<T>, totals[part]);
    }
  }
  for (int column = 0; column < columns; ++column)
    merged[column] = Ring::merge(double(results[column]), merged[column]);
}

#undef MESHATTN_UNROLLED

}  // namespace meshattn::MESHATTN_TARGET
