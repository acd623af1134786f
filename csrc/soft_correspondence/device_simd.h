// The solver's device (device.h) on a CPU, for one problem at a time.
// The calling thread must flush subnormals.
#pragma once

#include "soft_correspondence/packing.h"
#include "soft_correspondence/partition.h"

namespace meshattn::MESHATTN_TARGET {

// The most that the tiles of one call may take, unless one strip is larger. It holds 6,000 x 6,000 floats.
constexpr int64_t kTileBudgetBytes = 160 << 20;

template <class T>
class SinkhornDevice {
  using Matrix = sinkhorn::Matrix<T>;
  using Product = sinkhorn::Product<T>;
  using Reuse = sinkhorn::Reuse;
  using Stage = sinkhorn::Stage;

 public:
  static constexpr bool kCanKeep = true;

  struct Options {
    static constexpr int64_t problems = 1;
    bool stored;
    int threads;
  };

  static int64_t strip_bytes(int64_t columns) {
    return ceil_divide(columns, kTileColumns) * kTileSize * sizeof(T);
  }

  SinkhornDevice(const sinkhorn::Capacity& capacity, Options options, Arena& arena)
      : options_(options),
        largest_(capacity.rows, capacity.columns),
        width_(largest_.panels * kTileColumns),
        strip_size_(largest_.panels * kTileSize),
        workers_(worker_count(capacity, options, largest_.bands)),
        workspace_(arena.take<T>(options.stored && capacity.holds_tiles ? largest_.strips * strip_size_ : 0)),
        strips_(arena.take<T>(capacity.works_on_rows ? workers_ * strip_size_ : 0)),
        packed_y_(arena.take<T>(width_ * capacity.dimension)),
        packed_weights_(arena.take<T>(width_ * capacity.rank)),
        packed_few_(arena.take<T>(width_ * kFewChannels)),
        column_sums_(
            arena.take<T>(largest_.teams() * width_ * (capacity.column_channels + 2 * kFewChannels))),
        bias_(arena.take<T>(width_)),
        column_offsets_(arena.take<T>(width_)),
        input_(arena.take<T>(width_)),
        band_totals_(arena.take<double>(largest_.bands * width_)) {}

  // Rows are an odd number of cache lines apart, which spreads a column over all of the cache's sets. The
  // spare row is for vectors that start at a channel in the middle of the last one.
  static Matrix matrix(Arena& arena, int64_t points, int64_t channels) {
    constexpr int kLine = 64 / sizeof(T);
    const int64_t stride = channels ? round_up(channels, kLine) | kLine : 0;
    return {arena.take<T>((round_up(points, kBlockRows) + 1) * stride), 0, stride};
  }

  void select(int64_t) {}

  template <class Step>
  void map(int64_t points, int64_t channels, const Step& step) const {
    if (channels == 0) return;
    const int tasks = threads_for(points * channels);
    share_out(tasks, tasks, [&](int64_t task) {
      const Step own = step;  // out of reach of the stores, so that the loop vectorises
      const int64_t begin = points * task / tasks, end = points * (task + 1) / tasks, width = channels;
      for (int64_t point = begin; point < end; ++point) {
#pragma GCC ivdep
        for (int64_t channel = 0; channel < width; ++channel) own(0, point, channel);
      }
    });
  }

  template <class Term>
  void sum(int64_t points, int64_t channels, const Term& term,
           sinkhorn::Matrix<sinkhorn::SumPair> out) const {
    constexpr int kTaskChannels = 64;
    share_out(ceil_divide(channels, kTaskChannels), threads_for(points * channels), [&](int64_t task) {
      const int64_t first = task * kTaskChannels, count = smaller<int64_t>(channels - first, kTaskChannels);
      double firsts[kTaskChannels] = {}, seconds[kTaskChannels] = {};
      for (int64_t point = 0; point < points; ++point) {
        for (int64_t index = 0; index < count; ++index) {
          const sinkhorn::SumPair pair = term(0, point, first + index);
          firsts[index] += pair.first;
          seconds[index] += pair.second;
        }
      }
      for (int index = 0; index < count; ++index) out(0, 0, first + index) = {firsts[index], seconds[index]};
    });
  }

  void load(const sinkhorn::GibbsKernel<T>& kernel, Reuse reuse) {
    kernel_ = kernel;
    partition_ = {kernel.rows, kernel.columns};
    keeping_ = reuse == Reuse::keep;
    const bool holds = options_.stored && reuse != Reuse::never;
    tiles_ = keeping_ || (holds && reuse == Reuse::kept) ? kernel.kept : holds ? workspace_ : nullptr;
    held_ = holds && reuse == Reuse::kept ? Stage::kernel : Stage::empty;
    if (held_ == Stage::kernel) return;
    pack(kernel.y, kernel.dimension, kernel.dimension, packed_y_);
    copy_padded(kernel.bias, -kInfinity<T>, bias_);
  }

  // Both half-steps in one pass: a strip is still in the cache when its rows' results are known.
  template <class Ring, class RowStep, class ColumnStep>
  void sweep(Matrix input, const RowStep& row_step, const ColumnStep& column_step) {
    begin_pass(Ring::stage);
    copy_padded(input, 0, input_);
    for_bands([&](int64_t band, T* own_strip) {
      double* totals = band_totals_ + band * width_;
      for (int64_t column = 0; column < kernel_.columns; ++column) totals[column] = Ring::identity;
      const Span strips = partition_.strips_of(band);
      for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
        T* tiles = tiles_ ? tiles_ + strip * strip_size_ : own_strip;
        const int rows = rows_in(strip);
        T results[kTileRows];
        reduce_strip<Ring>(strip, tiles, results);
        for (int row = 0; row < rows; ++row)
          results[row] = row_step(0, strip * kTileRows + row, results[row]);
        for (int64_t panel = partition_.panels - 1; panel >= 0; --panel) {
          reduce_columns<Ring>(tiles + panel * kTileSize, rows, columns_in(panel), results,
                               totals + panel * kTileColumns);
        }
      }
    });
    end_pass(Ring::stage);
    for (int band = 1; band < partition_.bands; ++band) {
      for (int64_t column = 0; column < kernel_.columns; ++column) {
        band_totals_[column] = Ring::merge(band_totals_[band * width_ + column], band_totals_[column]);
      }
    }
    for (int64_t column = 0; column < kernel_.columns; ++column) column_step(0, column, band_totals_[column]);
  }

  void attend(const Product& to_rows) {
    begin_pass(Stage::kernel);
    copy_padded({}, 0, input_);
    pack_few(to_rows);
    for_bands([&](int64_t band, T* tiles) {
      const Span strips = partition_.strips_of(band);
      for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
        T peaks[kTileRows];
        reduce_strip<sinkhorn::MaxPlus>(strip, tiles, peaks);
        for (int row = 0; row < rows_in(strip); ++row) {
          kernel_.row_offsets(0, strip * kTileRows + row) = -peaks[row];
          memset(&to_rows.result(0, strip * kTileRows + row), 0, to_rows.channels * sizeof(T));
        }
        multiply_strip(strip, {0, partition_.panels}, to_rows, [&](int64_t panel) {
          return advance(tiles + panel * kTileSize, strip, panel, Stage::logits, Stage::kernel);
        });
      }
    });
  }

  // All products of a tile are taken while it is in the first-level cache.
  void multiply(const Product& to_rows, const Product& to_columns, const sinkhorn::Weights<T>& weights,
                const Product& unweighted) {
    begin_pass(Stage::kernel);
    pack(weights.right, weights.rank, weights.rank, packed_weights_);
    pack_few(to_rows);
    const int64_t unweighted_start = padded_channels(to_columns) * kTileColumns;
    const int64_t panel_size = unweighted_start + padded_channels(unweighted) * kTileColumns;
    const int64_t team_stride = partition_.panels * panel_size;
    partition_.for_cells(options_.threads, panel_size > 0, [&](int64_t band, Span panels, bool is_first) {
      T* sums = column_sums_ + band / partition_.team_size * team_stride;
      if (is_first)
        memset(sums + panels.begin * panel_size, 0, (panels.end - panels.begin) * panel_size * sizeof(T));
      alignas(64) T own_tile[kTileSize];
      const Span strips = partition_.strips_of(band);
      for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
        multiply_strip(strip, panels, to_rows, [&](int64_t panel) {
          T* place = tiles_ ? tiles_ + strip * strip_size_ + panel * kTileSize : own_tile;
          const T* tile = advance(place, strip, panel, held_, Stage::kernel);
          add_to_columns(tile, strip, panel, unweighted, sums + panel * panel_size + unweighted_start,
                         nullptr);
          if (weights.rank) {
            apply_weights(tile, operands(weights.left, packed_weights_, weights.rank, strip, panel),
                          own_tile);
            tile = own_tile;
          }
          add_to_columns(tile, strip, panel, to_columns, sums + panel * panel_size,
                         tile_after(strip, panel, panels));
          return tile;
        });
      }
    });
    end_pass(Stage::kernel);
    unpack(column_sums_, panel_size, to_columns);
    unpack(column_sums_ + unweighted_start, panel_size, unweighted);
  }

 private:
  // Each worker has a strip of its own to stream through.
  static int worker_count(const sinkhorn::Capacity& capacity, Options options, int bands) {
    return smaller<int64_t>(smaller(options.threads, bands),
                            ceil_divide(kTileBudgetBytes, strip_bytes(capacity.columns)));
  }

  static int64_t padded_channels(const Product& product) {
    return product.channels ? product.channels + kFewChannels - 1 : 0;
  }

  int threads_for(int64_t elements) const {
    constexpr int64_t kElementsWorthSharing = 1 << 17;
    return elements < kElementsWorthSharing ? 1 : options_.threads;
  }

  // Calls visit(band, a strip's worth of workspace).
  template <class Visit>
  void for_bands(const Visit& visit) const {
    const int bands = partition_.bands, workers = smaller(workers_, bands);
    share_out(workers, options_.threads, [&](int64_t worker) {
      for (int64_t band = bands * worker / workers; band < bands * (worker + 1) / workers; ++band) {
        visit(band, strips_ + worker * strip_size_);
      }
    });
  }

  void begin_pass(Stage stage) {
    if (held_ < Stage::kernel && stage == Stage::kernel)
      copy_padded(kernel_.column_offsets, 0, column_offsets_);
  }

  void end_pass(Stage stage) {
    if (options_.stored && tiles_) held_ = stage;
  }

  TileOperands<T> operands(Matrix points, const T* packed, int64_t depth, int64_t strip,
                           int64_t panel) const {
    return {&points(0, strip * kTileRows),
            points.point_stride,
            packed + panel * kTileColumns * depth,
            depth,
            rows_in(strip),
            columns_in(panel)};
  }

  // The held tile that comes next in a stretch of panels, if any.
  const T* tile_after(int64_t strip, int64_t panel, Span panels) const {
    if (++panel == panels.end) ++strip, panel = panels.begin;
    return tiles_ && strip < partition_.strips ? tiles_ + strip * strip_size_ + panel * kTileSize : nullptr;
  }

  const T* advance(T* tile, int64_t strip, int64_t panel, Stage held, Stage wanted) const {
    const int64_t left = panel * kTileColumns;
    if (held == Stage::empty) {
      compute_logits(tile, operands(kernel_.x, packed_y_, kernel_.dimension, strip, panel), bias_ + left,
                     tile_after(strip, panel, {0, partition_.panels}));
    }
    if (held < Stage::kernel && wanted == Stage::kernel) {
      exponentiate(tile, rows_in(strip), columns_in(panel), &kernel_.row_offsets(0, strip * kTileRows),
                   column_offsets_ + left);
      if (keeping_) clear_padding(tile, rows_in(strip), columns_in(panel));
    }
    return tile;
  }

  // Brings a strip to the ring's stage, and finds its rows' products with the input.
  template <class Ring>
  __attribute__((noinline)) void reduce_strip(int64_t strip, T* tiles, T* results) const {
    const int rows = rows_in(strip);
    Vector<T> totals[kTileRows];
    for (int row = 0; row < rows; ++row) totals[row] = splat(T(Ring::identity));
    for (int64_t panel = 0; panel < partition_.panels; ++panel) {
      reduce_rows<Ring>(advance(tiles + panel * kTileSize, strip, panel, held_, Ring::stage), rows,
                        columns_in(panel), input_ + panel * kTileColumns, totals);
    }
    for (int row = 0; row < rows; ++row) {
      results[row] = reduce_lanes(totals[row], [](auto a, auto b) { return Ring::merge(a, b); });
    }
  }

  template <class TileOf>
  void multiply_strip(int64_t strip, Span panels, const Product& product, const TileOf& tile_of) const {
    const int rows = rows_in(strip), few = few_channels<T>(product.channels);
    const int64_t top = strip * kTileRows, many = product.channels - few;
    alignas(64) T lane_sums[kTileRows * kFewChannels * kLanes<T>];
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const T* tile = tile_of(panel);
      const int64_t left = panel * kTileColumns;
      multiply_to_rows(tile, rows, columns_in(panel), &product.operand(0, left), product.operand.point_stride,
                       many, &product.result(0, top), product.result.point_stride);
      if (few) {
        multiply_few_to_rows(tile, rows, columns_in(panel), packed_few_ + left * kFewChannels,
                             panel == panels.begin, lane_sums);
      }
    }
    for (int row = 0; row < rows; ++row) {
      for (int channel = 0; channel < few; ++channel) {
        const T* lanes = lane_sums + (row * kFewChannels + channel) * kLanes<T>;
        product.result(0, top + row, many + channel) += sum_of_lanes(MESHATTN_TARGET::load(lanes));
      }
    }
  }

  void add_to_columns(const T* tile, int64_t strip, int64_t panel, const Product& product, T* sums,
                      const T* upcoming) const {
    if (product.channels == 0) return;
    multiply_to_columns(tile, rows_in(strip), columns_in(panel), &product.operand(0, strip * kTileRows),
                        product.operand.point_stride, product.channels, sums, upcoming);
  }

  void pack(Matrix points, int64_t channels, int64_t depth, T* packed) const {
    if (channels == 0) return;
    share_out(partition_.panels, threads_for(kernel_.columns * channels), [&](int64_t panel) {
      const int64_t left = panel * kTileColumns;
      pack_columns(&points(0, left), points.point_stride, columns_in(panel), channels, packed + left * depth);
    });
  }

  void pack_few(const Product& product) const {
    const int few = few_channels<T>(product.channels);
    pack(product.operand.from_channel(product.channels - few), few, kFewChannels, packed_few_);
  }

  // Adds up the teams' sums, in order.
  void unpack(T* sums, int64_t panel_size, const Product& product) const {
    const int64_t channels = product.channels;
    if (channels == 0) return;
    share_out(partition_.panels, threads_for(kernel_.columns * channels), [&](int64_t panel) {
      T* totals = sums + panel * panel_size;
      for (int team = 1; team < partition_.teams(); ++team) {
        const T* more = totals + team * partition_.panels * panel_size;
        for (int64_t entry = 0; entry < channels * kTileColumns; ++entry) totals[entry] += more[entry];
      }
      add_unpacked(totals, columns_in(panel), channels, &product.result(0, panel * kTileColumns),
                   product.result.point_stride);
    });
  }

  void copy_padded(Matrix vector, T padding, T* target) const {
    for (int64_t column = 0; column < kernel_.columns; ++column) target[column] = vector.or_zero(0, column);
    for (int64_t column = kernel_.columns; column < width_; ++column) target[column] = padding;
  }

  int rows_in(int64_t strip) const { return smaller<int64_t>(kernel_.rows - strip * kTileRows, kTileRows); }

  int columns_in(int64_t panel) const {
    return smaller<int64_t>(kernel_.columns - panel * kTileColumns, kTileColumns);
  }

  const Options options_;
  const Partition largest_;
  const int64_t width_, strip_size_;
  const int workers_;
  T *const workspace_, *const strips_, *const packed_y_, *const packed_weights_, *const packed_few_,
                                                                                     *const column_sums_;
  T *const bias_, *const column_offsets_, *const input_;  // padded to the width
  double* const band_totals_;
  sinkhorn::GibbsKernel<T> kernel_ = {};
  Partition partition_;
  T* tiles_ = nullptr;  // null when streaming
  Stage held_ = Stage::empty;
  bool keeping_ = false;
};

}  // namespace meshattn::MESHATTN_TARGET
