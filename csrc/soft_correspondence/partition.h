// How the CPU's tiles are shared between threads. It depends on the sizes alone, so no sum's order depends on
// the number of threads.
//
// Tiles lie in strips of rows and panels of columns. A thread owns whole bands of strips, so a tile never
// leaves the core that made it. Bands add to the columns' sums in teams, each with a copy of its own. At each
// step, the members of a team work on different stretches of the panels, as in a Latin square.
#pragma once

#include "core/threads.h"
#include "soft_correspondence/tiles_simd.h"

namespace meshattn::MESHATTN_TARGET {

// Below this many pairs of points, a problem's sweeps are too short to share between threads.
constexpr int64_t kPairsWorthSharing = 192 * 192;

// Unlike parallel_for, this gives each thread the same stretch of tasks in every call, so it finds its tiles
// in its own cache. The calling thread already flushes subnormals, and changing that mode is slow beside a
// small task.
template <class Body>
void share_out(int64_t tasks, [[maybe_unused]] int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t task = 0; task < tasks; ++task) {
      const FlushSubnormals flush;
      body(task);
    }
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task);
}

struct Span {
  int64_t begin, end;
};

struct Partition {
  static constexpr int kMostBands = 64;

  int64_t strips = 0, panels = 0;
  int bands = 1, team_size = 1;

  Partition() = default;

  Partition(int64_t rows, int64_t columns)
      : strips(ceil_divide(rows, kTileRows)), panels(ceil_divide(columns, kTileColumns)) {
    if (rows * columns >= kPairsWorthSharing && strips > 1) bands = 2;
    while (bands > 1 && bands < kMostBands && 4 * bands <= strips) bands *= 2;
    while (4 * team_size <= smaller<int64_t>(bands, panels)) team_size *= 2;
  }

  int teams() const { return bands / team_size; }

  Span strips_of(int64_t band) const { return {strips * band / bands, strips * (band + 1) / bands}; }

  Span panels_of(int64_t band, int step) const {
    const int64_t stretch = (band + step) % team_size;
    return {panels * stretch / team_size, panels * (stretch + 1) / team_size};
  }

  // Calls visit(band, panels, whether the band's team is new to them), covering every tile once.
  template <class Visit>
  void for_cells(int threads, bool adds_to_columns, const Visit& visit) const {
    const auto cell = [&](int64_t band, int step) { visit(band, panels_of(band, step), step == 0); };
    if (!adds_to_columns) {
      share_out(bands, threads, [&](int64_t band) { visit(band, Span{0, panels}, false); });
    } else if (teams() % threads == 0) {  // whole teams to a thread need no barriers
      share_out(teams(), threads, [&](int64_t team) {
        for (int step = 0; step < team_size; ++step) {
          for (int member = 0; member < team_size; ++member) cell(team * team_size + member, step);
        }
      });
    } else {
      for (int step = 0; step < team_size; ++step) {
        share_out(bands, threads, [&](int64_t band) { cell(band, step); });
      }
    }
  }
};

}  // namespace meshattn::MESHATTN_TARGET
