// A CPU thread's working set: the edges of a few nodes, and their activations, small enough to stay in cache.
#pragma once

#include "core/arena.h"
#include "core/threads.h"
#include "edge_attention/channel_panel.h"
#include "edge_attention/edge_math.h"
#include "edge_attention/small_product.h"

namespace meshattn::MESHATTN_TARGET {

// Twelve sums, two right factors and a broadcast fill AVX2's sixteen registers.
constexpr int kEdgeAccumulators = 12;
constexpr int64_t kTileEdges = 8 * kEdgeAccumulators;

// A node whose output the tile computes. Its edges to other nodes fill slots [begin, end).
struct Centre {
  int64_t row, begin, end, self_edges;
};

struct Edge {
  int64_t centre, neighbour;  // rows
};

// The most edges that one node can bring to a tile.
template <class T>
int64_t highest_degree(const AttentionInputs<T>& in) {
  int64_t degree = 0;
  for (int64_t node = 0; node < in.nodes; ++node) {
    const Span entries = entries_of(in, node);
    degree = larger(degree, entries.end - entries.begin);
  }
  return degree;
}

// Calls finish(slot, column, vector) over a hidden layer's activations times `right`.
template <class T, class Finish>
MESHATTN_INLINE void multiply_hidden(const T* hidden, RightFactor<T> right, int64_t slots, Finish finish) {
  if (right.depth == kWidthStep) {
    multiply<kEdgeAccumulators>(LeftFactor<T, kWidthStep>{hidden, 1}, right, slots, finish);
  } else {
    multiply<kEdgeAccumulators>(LeftFactor<T>{hidden, 1, right.depth}, right, slots, finish);
  }
}

// Every self edge has the same activations, so they all share slot 0.
template <class T>
struct EdgeTile {
  int64_t most_entries, capacity;  // of one node, and in slots
  Centre* centres;
  Edge* edges;       // (slots)
  T* first_hidden;   // (slots, first_width)
  T* second_hidden;  // (slots, second_width)
  T* weights;        // (slots, kPanelChannels), for one panel at a time
  int64_t centre_count = 0, slot_count = 0;

  EdgeTile(const AttentionInputs<T>& in, int64_t degree, Arena& arena)
      : most_entries(degree),
        capacity(larger(kTileEdges, degree) + kEdgeAccumulators + 1),
        centres(arena.take<Centre>(kTileEdges)),
        edges(arena.take<Edge>(capacity)),
        first_hidden(arena.take<T>(capacity * in.first_width)),
        second_hidden(arena.take<T>(capacity * in.second_width)),
        weights(arena.take<T>(capacity * kPanelChannels<T>)) {}

  // Takes whole nodes from positions [begin, end), which count through each instance's nodes in turn, and
  // runs the hidden layers on their edges. Returns the first position left over.
  int64_t fill(const AttentionInputs<T>& in, int64_t begin, int64_t end) {
    in.offsets ? gather_edges<false>(in, begin, end) : gather_edges<true>(in, begin, end);
    run_first_layer(in);
    multiply_hidden<T>(first_hidden, {in.w2, in.first_width, in.second_width}, slot_count,
                       [hidden = second_hidden, bias = in.b2, width = in.second_width](
                           int64_t slot, int64_t unit, Vector<T> sum) {
                         store(hidden + slot * width + unit, relu(sum + load(bias + unit)));
                       });
    return begin + centre_count;
  }

 private:
  template <bool complete>
  __attribute__((noinline)) void gather_edges(const AttentionInputs<T> in, int64_t begin, int64_t end) {
    const EdgeTile tile = *this;
    const int64_t limit = smaller(end - begin, kTileEdges), instance = begin / in.nodes;
    int64_t node = begin % in.nodes, site = instance % in.sites, origin = first_row(in, instance);
    int64_t count = 0, slot = 1;
    for (; count < limit; ++count) {
      const Span entries = complete ? Span{0, in.nodes} : entries_of(in, node);
      // Another thread may have changed the offsets since the tile was sized.
      const int64_t degree = smaller(entries.end - entries.begin, tile.most_entries);
      if (count > 0 && slot + degree - 1 > kTileEdges) break;
      Centre centre{origin + node * in.sites, slot, slot, complete};
      if constexpr (complete) {
        const int64_t last = origin + (in.nodes - 1) * in.sites;
        for (int64_t row = origin; row < last; row += in.sites) {
          tile.edges[slot++] = {centre.row, row < centre.row ? row : row + in.sites};
        }
      } else {
        for (int64_t entry = entries.begin; entry < entries.begin + degree; ++entry) {
          const int64_t neighbour = node_at(in, entry);
          tile.edges[slot] = {centre.row, origin + neighbour * in.sites};
          centre.self_edges += neighbour == node;
          slot += (neighbour != node) & (neighbour >= 0);
        }
      }
      centre.end = slot;
      tile.centres[count] = centre;
      if (++node < in.nodes) continue;
      node = 0, ++origin;
      if (++site == in.sites) site = 0, origin += (in.nodes - 1) * in.sites;
    }
    // Products round their rows up, and prefetch through these.
    tile.edges[0] = {};
    for (int spare = 0; spare < kEdgeAccumulators; ++spare) tile.edges[slot + spare] = {};
    centre_count = count;
    slot_count = slot;
  }

  __attribute__((noinline)) void run_first_layer(const AttentionInputs<T> in) const {
    const EdgeTile tile = *this;
    const int64_t width = in.first_width;
    // A mesh's neighbours may lie anywhere in their instance, and a window's are at the same site.
    const int64_t rows_ahead = in.offsets ? smaller<int64_t>(in.nodes, 2048) : 32;
    for (int64_t unit = 0; unit < width; unit += kLanes<T>) {
      const Vector<T> bias = load(in.b1 + unit);
      store(tile.first_hidden + unit, relu(bias));
      for (int64_t slot = 1; slot < tile.slot_count; ++slot) {
        const Edge edge = tile.edges[slot];
        __builtin_prefetch(in.keys + (edge.centre + rows_ahead) * width + unit);
        store(tile.first_hidden + slot * width + unit,
              first_layer(load(in.keys + edge.neighbour * width + unit),
                          load(in.keys + edge.centre * width + unit), bias));
      }
    }
  }
};

// Room for each thread's own `Workspace(in, highest degree, arena)`.
template <class Workspace, class T>
class PerThread {
 public:
  PerThread(const AttentionInputs<T>& in, int64_t degree, int threads, Arena& arena)
      : in_(in), degree_(degree) {
    Arena measured;
    Workspace(in, degree, measured);
    bytes_ = measured.next;
    start_ = reinterpret_cast<uintptr_t>(arena.take<char>(threads * bytes_));
  }

  Workspace operator[](int worker) const {
    Arena arena{start_ + worker * bytes_};
    return Workspace(in_, degree_, arena);
  }

 private:
  const AttentionInputs<T>& in_;
  int64_t degree_;
  uintptr_t start_, bytes_;
};

}  // namespace meshattn::MESHATTN_TARGET
