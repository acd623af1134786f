// The forward pass on tensor cores. Activations stay in fragments, so the softmax is elementwise and the edge
// loop has no barrier.
#include "edge_attention/edge_mlp.cuh"
#include "edge_attention/online_softmax.cuh"
#include "edge_attention/softmax_statistics.cuh"
#include "edge_attention/variants.cuh"

namespace meshattn::cuda {
namespace {

template <int kChannels>
constexpr int kResidentBlocks = kChannels == kNarrowGroup ? 4 : 3;

// Code for sm_100 and later needs more registers, and would spill with that many blocks.
#if __CUDA_ARCH__ >= 1000
constexpr int kResidentBlockReduction = 1;
#else
constexpr int kResidentBlockReduction = 0;
#endif

// Unshifted weights are scaled by this, and totals from 1 to its square are accepted. That covers a largest
// logit within about 27 of zero, and no product that matters underflows unless the value itself does.
constexpr float kUnshiftedWeightScale = 0x1p40f;

template <class Tile, int kChannels>
class ForwardWarp {
  using ChannelFragment = Fragment<kChannels>;

 public:
  __device__ __forceinline__ ForwardWarp(const EdgeAttention<float>& args, const Tiling& tiling,
                                         const EdgeMlp<kChannels>& mlp)
      : args_(args), tiling_(tiling), mlp_(mlp), channels_(get_group_channels<kChannels>(args.inputs)) {}

  // Returns false, and writes nothing, if any of the tile's softmaxes needs a shift.
  __device__ __forceinline__ bool attend_unshifted(int tile_index) const {
    Tile tile(args_.inputs, tiling_, tile_index);
    ChannelFragment totals = {}, sums = {};
    for_each_term(tile, [&](int half, int element, float logit, float value) {
      const float weight = fast_exp(logit) * kUnshiftedWeightScale;
      totals.at[half][element] += weight;
      sums.at[half][element] = fmaf(weight, value, sums.at[half][element]);
    });
    // With the shift, a single edge has a weight of exactly 1.
    bool is_accepted = !tile.has_single_edge_row();
    totals.for_each([&](int half, int element) {
      const float total =
          fmaf(sums.at[half][element], 0, totals.at[half][element]);  // NaN if the sum overflowed
      is_accepted &= !tile.rows.is_active[half] |
                     ((total >= 1) & (total <= kUnshiftedWeightScale * kUnshiftedWeightScale));
    });
    if (__any_sync(kAllLanes, !is_accepted)) return false;
    store_results(tile.rows, sums, totals, kUnshiftedWeightScale);
    return true;
  }

  __device__ __forceinline__ void attend_shifted(int tile_index) const {
    Tile tile(args_.inputs, tiling_, tile_index);
    // In registers, the running maxima would limit the occupancy of the usual path too.
    MESHATTN_SHARED(float, shared_maxima, 2 * ChannelFragment::kLaneColumns * kTileThreads);
    const auto get_maximum = [&](int half, int element)->volatile float& {
      return shared_maxima[(2 * element + half) * kTileThreads + threadIdx.x];
    };
    ChannelFragment totals = {}, sums = {};
    totals.for_each([&](int half, int element) { get_maximum(half, element) = -kLargestFinite<float>; });
    for_each_term(tile, [&](int half, int element, float logit, float value) {
      float max_logit = get_maximum(half, element);
      add_softmax_term(logit, value, max_logit, totals.at[half][element], sums.at[half][element], fast_exp);
      get_maximum(half, element) = max_logit;
    });
    if (args_.statistics) {
      ChannelFragment max_logits;
      max_logits.for_each(
          [&](int half, int element) { max_logits.at[half][element] = get_maximum(half, element); });
      channels_.store(max_logits, args_.statistics + tiling_.row_count * channels_.column_count, tile.rows);
    }
    store_results(tile.rows, sums, totals, -1);
  }

 private:
  // Calls add_term(half, element, logit, value) for every edge and channel of the lane's rows.
  template <class AddTerm>
  __device__ __forceinline__ void for_each_term(Tile& tile, AddTerm add_term) const {
    const AttentionInputs<float>& in = args_.inputs;
    const auto key_columns = get_key_columns();
    HiddenFragment keys = key_columns.load(in.keys, tile.rows, in.key_format);
    RowPair next_rows = tile.advance_to(0);
    HiddenFragment next_keys = key_columns.load(in.keys, next_rows, in.key_format);
    keys = key_columns.decode(keys, in.key_format);
#pragma unroll 1
    for (int step = 0; step < tile.step_count; ++step) {
      const RowPair far_rows = next_rows;
      const HiddenFragment first_hidden =
          mlp_.run_first_layer(key_columns.decode(next_keys, in.key_format), keys);
      ChannelFragment values = channels_.load(in.values, far_rows, in.value_format);
      const ChannelFragment logits = mlp_.w3.multiply(mlp_.run_second_layer(first_hidden));
      values = channels_.decode(values, in.value_format);
      next_rows = tile.advance_to(step + 1);
      next_keys = key_columns.load(in.keys, next_rows, in.key_format);
      logits.for_each([&](int half, int element) {
        if (!Tile::kIsWindow && !far_rows.is_active[half]) return;
        add_term(half, element, logits.at[half][element], values.at[half][element]);
      });
    }
  }

  // The first array of the statistics gets `numerator` / total.
  __device__ __forceinline__ void store_results(RowPair rows, ChannelFragment sums, ChannelFragment totals,
                                                float numerator) const {
    sums.for_each([&](int half, int element) {
      sums.at[half][element] = fast_divide(sums.at[half][element], totals.at[half][element]);
    });
    channels_.store(sums, args_.output, rows);
    if (!args_.statistics) return;
    channels_.store(sums, args_.statistics + 2 * (tiling_.row_count * channels_.column_count), rows);
    totals.for_each([&](int half, int element) {
      totals.at[half][element] = copysignf(fast_divide(numerator, totals.at[half][element]), numerator);
    });
    channels_.store(totals, args_.statistics, rows);
  }

  const EdgeAttention<float>& args_;
  const Tiling& tiling_;
  const EdgeMlp<kChannels>& mlp_;
  const ColumnRange<kChannels> channels_;
};

template <class Tile, int kChannels>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<kChannels> - kResidentBlockReduction)
    attend_on_tensor_cores(EdgeAttention<float> args, Tiling tiling) {
  MESHATTN_SHARED(EdgeMlp<kChannels>, mlp, 1);
  mlp->fill(args.inputs);
  __syncthreads();
  const ForwardWarp<Tile, kChannels> warp(args, tiling, *mlp);
  tiling.for_each_tile([&](int tile_index) {
    if (!warp.attend_unshifted(tile_index)) warp.attend_shifted(tile_index);
  });
}

}  // namespace

void run_on_tensor_cores(const EdgeAttention<float>& args, const Context& context) {
  const Tiling tiling(args.inputs, kFragmentRows);
  dispatch_shape(args.inputs, [&](auto shape) {
    constexpr int kChannels = decltype(shape)::kChannels;
    const dim3 grid = tiling.get_grid(args.inputs.channels, kResidentBlocks<kChannels>, context);
    launch(attend_on_tensor_cores<typename decltype(shape)::Tile, kChannels>, {grid, kTileThreads}, context,
           args, tiling);
  });
}

}  // namespace meshattn::cuda
