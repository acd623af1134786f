// The last layer, the softmax and the weighted sum of a CPU tile, for one panel of channels.
//
// A softmax needs its shift only to stay in range. So the exponentials are taken as the logits leave the
// registers, with no shift, and a centre whose sums then show trouble starts again from its largest logit.
#pragma once

#include "edge_attention/edge_tile.h"
#include "edge_attention/unshifted_weight.h"

namespace meshattn::MESHATTN_TARGET {

// Totals from 1 to this are trusted. They come from a largest logit within about 27 of zero.
constexpr float kLargestTotal = kWeightScale * kWeightScale;

// w3, with its rows padded with zeros to whole vectors.
template <class T>
struct PaddedLastLayer {
  int64_t pitch;
  T* data;

  PaddedLastLayer(const AttentionInputs<T>& in, Arena& arena)
      : pitch(round_up(in.channels, kLanes<T>)), data(arena.take<T>(in.second_width * pitch)) {}

  void fill(const AttentionInputs<T> in) const {
    for (int64_t unit = 0; unit < in.second_width; ++unit) {
      store(data + (unit + 1) * pitch - kLanes<T>, Vector<T>{});
      memcpy(data + unit * pitch, in.w3 + unit * in.channels, in.channels * sizeof(T));
    }
  }
};

#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512F__)
// With up to four channels and sixteen units, each quarter of a vector sums four of the units, and four edges
// share one exponential. An edge's weights end up repeated in every quarter.
inline void exponentiate_four_channels(const float* w3, int64_t pitch, const float* hidden, int64_t slots,
                                       float* weights) {
  using V = Vector<float>;
  V factors[4];
  for (int k = 0; k < 4; ++k) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      factors[k] = _mm512_mask_broadcast_f32x4(quarter ? factors[k] : V{}, 0xf << 4 * quarter,
                                               _mm_loadu_ps(w3 + (4 * quarter + k) * pitch));
    }
  }
  const auto partial_logits = [&](int64_t slot) {
    const V units = load(hidden + slot * kWidthStep);
    V sums = factors[0] * _mm512_maskz_permute_ps(0xffff, units, 0x00);
    sums = multiply_add<V>(factors[1], _mm512_maskz_permute_ps(0xffff, units, 0x55), sums);
    sums = multiply_add<V>(factors[2], _mm512_maskz_permute_ps(0xffff, units, 0xaa), sums);
    return multiply_add<V>(factors[3], _mm512_maskz_permute_ps(0xffff, units, 0xff), sums);
  };
  const auto add_adjacent_quarters = [](V a, V b) -> V {
    return _mm512_maskz_shuffle_f32x4(0xffff, a, b, 0x88) + _mm512_maskz_shuffle_f32x4(0xffff, a, b, 0xdd);
  };
  for (int64_t slot = 0; slot < slots; slot += 4) {
    const V four = unshifted_weight(
        add_adjacent_quarters(add_adjacent_quarters(partial_logits(slot), partial_logits(slot + 1)),
                              add_adjacent_quarters(partial_logits(slot + 2), partial_logits(slot + 3))));
    MESHATTN_UNROLL
    for (int edge = 0; edge < 4; ++edge) {
      const Mask<float> lanes = (lane_numbers<float>() & 3) + 4 * edge;
      store(weights + (slot + edge) * kPanelChannels<float>,
            V(_mm512_maskz_permutexvar_ps(0xffff, __m512i(lanes), four)));
    }
  }
}
#endif

// Fills the tile's weights for `count` channels from `first` on. This has memory bandwidth to spare, so it
// also fetches each neighbour's values and each centre's part of `centre_rows`, which is like the values.
template <class T>
void exponentiate_logits(const AttentionInputs<T>& in, const PaddedLastLayer<T>& w3, const EdgeTile<T>& tile,
                         int64_t first, int64_t count, const T* centre_rows) {
#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) {
    if (count <= 4 && in.second_width == kWidthStep) {
      return exponentiate_four_channels(w3.data + first, w3.pitch, tile.second_hidden, tile.slot_count,
                                        tile.weights);
    }
  }
#endif
  multiply_hidden<T>(
      tile.second_hidden, {w3.data + first, in.second_width, round_up(count, kLanes<T>), w3.pitch},
      tile.slot_count,
      [weights = tile.weights, edges = tile.edges, values = in.values + first, centres = centre_rows + first,
       channels = in.channels](int64_t slot, int64_t channel, Vector<T> logit) {
        if (kVectorBytes == 64 || channel % (2 * kLanes<T>) == 0) {
          __builtin_prefetch(values + edges[slot].neighbour * channels + channel);
          __builtin_prefetch(centres + edges[slot].centre * channels + channel);
        }
        store(weights + slot * kPanelChannels<T> + channel, unshifted_weight(logit));
      });
}

// Overwrites a centre's weights with ones relative to its largest logit, and gives that of its self edge.
template <class T, class Panel>
__attribute__((noinline)) void shift_weights(const AttentionInputs<T>& in, const EdgeTile<T>& tile,
                                             const Centre centre, const Panel panel, T* self_weights) {
  constexpr int vectors = Panel::vectors;
  const auto for_each_edge = [&](auto visit) {
    if (centre.self_edges) visit(0, self_weights);
    for (int64_t slot = centre.begin; slot < centre.end; ++slot) {
      visit(slot, tile.weights + slot * kPanelChannels<T>);
    }
  };
  Vector<T> largest[vectors];
  for (int v = 0; v < vectors; ++v) {
    largest[v] = splat(-kInfinity<T>);
    store(self_weights + v * kLanes<T>, Vector<T>{});
  }
  for_each_edge([&](int64_t slot, T* weights) {
    // A compensated sum, since at this size every rounding of a logit shows in its weight.
    Vector<T> logits[vectors] = {}, lost[vectors] = {};
    for (int64_t unit = 0; unit < in.second_width; ++unit) {
      const Vector<T> activation = splat(tile.second_hidden[slot * in.second_width + unit]);
      MESHATTN_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const Vector<T> term = multiply_add(activation, panel.read(in.w3 + unit * in.channels, v), lost[v]);
        const Vector<T> sum = logits[v] + term;
        lost[v] = term - (sum - logits[v]);
        logits[v] = sum;
      }
    }
    MESHATTN_UNROLL
    for (int v = 0; v < vectors; ++v) {
      store(weights + v * kLanes<T>, logits[v]);
      largest[v] = larger(largest[v], logits[v]);
    }
  });
  for_each_edge([&](int64_t, T* weights) {
    for (int v = 0; v < vectors; ++v) {
      store(weights + v * kLanes<T>, relative_weight<T>(load(weights + v * kLanes<T>), largest[v]));
    }
  });
}

// One centre's sums. Afterwards its weights in the tile, like `self_weight`, are relative to `total`.
template <class T, class Panel>
struct Softmax {
  static constexpr int vectors = Panel::vectors;
  Vector<T> self_weight[vectors], total[vectors], weighted_sum[vectors];

  MESHATTN_INLINE Softmax(const AttentionInputs<T>& in, const EdgeTile<T>& tile, const Centre& centre,
                          const Panel& panel) {
    add_up(in, tile, centre, panel, tile.weights);
    // Alone, a centre takes the shift too, which makes its weight exactly 1 and its logit's gradient 0.
    if (__builtin_expect(centre.begin < centre.end && is_in_range(), true)) return;
    T self_weights[kPanelChannels<T>];
    shift_weights(AttentionInputs<T>(in), EdgeTile<T>(tile), centre, panel, self_weights);
    add_up(in, tile, centre, panel, self_weights);
  }

  MESHATTN_INLINE Vector<T> output(int v) const { return weighted_sum[v] / total[v]; }

 private:
  MESHATTN_INLINE void add_up(const AttentionInputs<T>& in, const EdgeTile<T>& tile, const Centre& centre,
                              const Panel& panel, const T* self_weights) {
    MESHATTN_UNROLL
    for (int v = 0; v < vectors; ++v) {
      total[v] = self_weight[v] = load(self_weights + v * kLanes<T>) * T(centre.self_edges);
      weighted_sum[v] = self_weight[v] * panel.read(in.values + centre.row * in.channels, v);
    }
    for (int64_t slot = centre.begin; slot < centre.end; ++slot) {
      const T* value = in.values + tile.edges[slot].neighbour * in.channels;
      MESHATTN_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const Vector<T> weight = load(tile.weights + slot * kPanelChannels<T> + v * kLanes<T>);
        total[v] += weight;
        weighted_sum[v] = multiply_add(weight, panel.read(value, v), weighted_sum[v]);
      }
    }
  }

  MESHATTN_INLINE bool is_in_range() const {
    Vector<T> least = total[0], totals = total[0], sums = weighted_sum[0];
    MESHATTN_UNROLL
    for (int v = 1; v < vectors; ++v) {
      least = smaller(least, total[v]), totals += total[v], sums += weighted_sum[v];
    }
    // A sum that overflowed turns into NaN here, which fails the comparison.
    totals = multiply_add(sums, Vector<T>{}, totals);
    const Mask<T> in_range = (least >= T(1)) & (totals < T(kLargestTotal));
    return mask_bits(in_range) == (1u << kLanes<T>)-1;
  }
};

}  // namespace meshattn::MESHATTN_TARGET
