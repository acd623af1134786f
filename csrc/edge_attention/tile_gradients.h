// The backward pass over one CPU tile.
#pragma once

#include "edge_attention/tile_softmax.h"

namespace meshattn::MESHATTN_TARGET {

// These products have a hidden width or the channels as rows, which twelve would not divide.
constexpr int kParameterAccumulators = 8;

template <class T>
MESHATTN_INLINE void add_to(T* destination, Vector<T> value) {
  store(destination, load(destination) + value);
}

// The weights in the forms that the backward pass multiplies by.
template <class T>
struct BackwardWeights {
  PaddedLastLayer<T> w3;
  T *w2_transposed, *w3_transposed;

  BackwardWeights(const AttentionInputs<T>& in, Arena& arena)
      : w3(in, arena),
        w2_transposed(arena.take<T>(in.second_width * in.first_width)),
        w3_transposed(arena.take<T>(in.channels * in.second_width)) {}

  void fill(const AttentionInputs<T>& in) const {
    w3.fill(in);
    transpose(in.w2, in.first_width, in.second_width, w2_transposed);
    transpose(in.w3, in.second_width, in.channels, w3_transposed);
  }

 private:
  static void transpose(const T* matrix, int64_t rows, int64_t columns, T* result) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        result[column * rows + row] = matrix[row * columns + column];
      }
    }
  }
};

// Where a task adds its gradients. No other task writes to these rows or parameters.
template <class T>
struct Gradients {
  T *keys, *values;
  double* parameters;  // as in ParameterLayout
};

template <class T>
struct GradientTile : EdgeTile<T> {
  T* grad_second;  // like second_hidden
  T* sums;         // recent gradients of w2 and w3, as in ParameterLayout

  GradientTile(const AttentionInputs<T>& in, int64_t degree, Arena& arena)
      : EdgeTile<T>(in, degree, arena),
        grad_second(arena.take<T>(this->capacity * in.second_width)),
        sums(arena.take<T>(ParameterLayout(in).size)) {}
};

// Scatters the values' gradients, and replaces the tile's weights with the gradients of their logits.
template <class T, class Panel>
__attribute__((noinline)) void backpropagate_softmax(const AttentionInputs<T>& inputs,
                                                     const EdgeTile<T>& filled, const Panel panel,
                                                     const T* grad_output, T* grad_values) {
  constexpr int vectors = Panel::vectors;
  // Copies, which the stores below cannot alias.
  const AttentionInputs<T> in = inputs;
  const EdgeTile<T> tile = filled;
  Vector<T> self_gradients[vectors] = {};
  for (int64_t index = 0; index < tile.centre_count; ++index) {
    const Centre centre = tile.centres[index];
    const Softmax<T, Panel> softmax(in, tile, centre, panel);
    Vector<T> inverse_total[vectors], cotangent[vectors], output[vectors];
    const auto scatter = [&](int64_t row, int v, Vector<T> weight) {
      T* sums = grad_values + row * in.channels;
      const Vector<T> gradient = weight * inverse_total[v] * cotangent[v];
      panel.write(sums, v, panel.read(sums, v) + gradient);
      return logit_gradient(gradient, panel.read(in.values + row * in.channels, v), output[v]);
    };
    MESHATTN_UNROLL
    for (int v = 0; v < vectors; ++v) {
      output[v] = softmax.output(v);
      inverse_total[v] = 1 / softmax.total[v];
      cotangent[v] = panel.read(grad_output + centre.row * in.channels, v);
      self_gradients[v] += scatter(centre.row, v, softmax.self_weight[v]);
    }
    for (int64_t slot = centre.begin; slot < centre.end; ++slot) {
      const int64_t row = tile.edges[slot].neighbour;
      MESHATTN_UNROLL
      for (int v = 0; v < vectors; ++v) {
        T* weight = tile.weights + slot * kPanelChannels<T> + v * kLanes<T>;
        store(weight, scatter(row, v, load(weight)));
      }
    }
  }
  MESHATTN_UNROLL
  for (int v = 0; v < vectors; ++v) store(tile.weights + v * kLanes<T>, self_gradients[v]);
}

// Adds transpose(left) @ right to `sums`.
template <class T>
void add_outer_products(const T* left, int64_t pitch, int64_t height, RightFactor<T> right, T* sums) {
  multiply<kParameterAccumulators>(
      LeftFactor<T, 1>{left, pitch}, right, height,
      [sums, height, width = right.width](int64_t row, int64_t column, Vector<T> sum) {
        if (row < height) add_to(sums + row * width + column, sum);
      });
}

// From the gradients of one panel's logits to those of w3 and of the second hidden layer.
template <class T>
void backpropagate_last_layer(const AttentionInputs<T>& in, const T* w3_transposed,
                              const GradientTile<T>& tile, int64_t first, int64_t channels) {
  const int64_t width = in.second_width;
  add_outer_products<T>(tile.weights, kPanelChannels<T>, channels,
                        {tile.second_hidden, tile.slot_count, width},
                        tile.sums + ParameterLayout(in).w3 + first * width);
  multiply<kEdgeAccumulators>(LeftFactor<T, kPanelChannels<T>>{tile.weights, 1},
                              RightFactor<T>{w3_transposed + first * width, channels, width}, tile.slot_count,
                              [gradients = tile.grad_second, hidden = tile.second_hidden, width, first](
                                  int64_t slot, int64_t unit, Vector<T> sum) {
                                const int64_t at = slot * width + unit;
                                const Vector<T> earlier = first ? load(gradients + at) : Vector<T>{};
                                store(gradients + at, earlier + relu_gradient(load(hidden + at), sum));
                              });
}

// In double precision, since a softmax's gradients sum to zero and so these terms largely cancel.
template <class T>
void add_bias_gradients(const T* gradients, int64_t slots, int64_t width, double* totals) {
  for (int64_t step = 0; step < width; step += kWidthStep) {
    double sums[kWidthStep] = {};
    for (int64_t slot = 0; slot < slots; ++slot) {
      for (int unit = 0; unit < kWidthStep; ++unit) sums[unit] += gradients[slot * width + step + unit];
    }
    for (int unit = 0; unit < kWidthStep; ++unit) totals[step + unit] += sums[unit];
  }
}

template <class T>
void scatter_key_gradients(const EdgeTile<T> tile, int64_t width, T* grad_keys) {
  constexpr int vectors = kWidthStep / kLanes<T>;
  for (int64_t step = 0; step < width; step += kWidthStep) {
    for (int64_t index = 0; index < tile.centre_count; ++index) {
      const Centre centre = tile.centres[index];
      Vector<T> sums[vectors] = {};
      for (int64_t slot = centre.begin; slot < centre.end; ++slot) {
        T* neighbour = grad_keys + tile.edges[slot].neighbour * width + step;
        for (int v = 0; v < vectors; ++v) {
          const Vector<T> gradient = load(tile.first_hidden + slot * width + step + v * kLanes<T>);
          add_to(neighbour + v * kLanes<T>, gradient);
          sums[v] -= gradient;
        }
      }
      for (int v = 0; v < vectors; ++v) {
        add_to(grad_keys + centre.row * width + step + v * kLanes<T>, sums[v]);
      }
    }
  }
}

template <class T>
void backpropagate_tile(const EdgeAttentionBackward<T>& args, const BackwardWeights<T>& weights,
                        const GradientTile<T>& tile, const Gradients<T>& gradients) {
  const AttentionInputs<T>& in = args.inputs;
  for_each_panel<T>(in.channels, [&](auto panel) {
    exponentiate_logits(in, weights.w3, tile, panel.first, panel.channels, args.grad_output);
    backpropagate_softmax(in, tile, panel, args.grad_output, gradients.values);
    backpropagate_last_layer(in, weights.w3_transposed, tile, panel.first, panel.channels);
  });

  const ParameterLayout layout(in);
  const int64_t first = in.first_width, second = in.second_width, slots = tile.slot_count;
  add_bias_gradients(tile.grad_second, slots, second, gradients.parameters + layout.b2);
  add_outer_products<T>(tile.first_hidden, first, first, {tile.grad_second, slots, second},
                        tile.sums + layout.w2);
  // The first layer's activations give way to the gradient before their ReLU.
  multiply_hidden<T>(tile.grad_second, {weights.w2_transposed, second, first}, slots,
                     [hidden = tile.first_hidden, first](int64_t slot, int64_t unit, Vector<T> sum) {
                       T* activation = hidden + slot * first + unit;
                       store(activation, relu_gradient(load(activation), sum));
                     });
  add_bias_gradients(tile.first_hidden, slots, first, gradients.parameters);
  scatter_key_gradients<T>(tile, first, gradients.keys);
}

}  // namespace meshattn::MESHATTN_TARGET
