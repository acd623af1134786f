// The backward pass on tensor cores. A warp visits each edge once, from the neighbor's side, so it owns the
// gradients of its values. What belongs to other rows and to the parameters goes to the reduction kernel.
// There are no atomics.
#include "core/arena.h"
#include "edge_attention/backward_workspace.cuh"
#include "edge_attention/edge_mlp.cuh"
#include "edge_attention/reverse_edges.cuh"
#include "edge_attention/softmax_statistics.cuh"
#include "edge_attention/variants.cuh"

namespace meshattn::cuda {
namespace {

template <int kChannels>
constexpr int kResidentBlocks = kChannels == kNarrowGroup ? 3 : 2;

// Tiles hold whole windows if those fill this many of their rows.
constexpr int kMinWindowTileRows = 12;

// A bias's terms largely cancel, so their sum moves to double precision at least this often.
constexpr int kStepsPerBiasFlush = 16;

// The first column of each fragment in a warp's staged rows.
enum StagedColumn {
  kFirstHidden = 0,
  kSecondHidden = kWidthStep,
  kGradSecondHidden = 2 * kWidthStep,
  kKeyTerms = 3 * kWidthStep,
  kGradLogits = 4 * kWidthStep
};

// The tile's own values come last. They are staged only to free registers.
template <int kChannels>
constexpr int kValues = kGradLogits + kChannels;

template <int kChannels>
using WarpStagedRows = StagedRows<kValues<kChannels> + kChannels>;

template <int kChannels>
struct SharedMemory {
  EdgeMlp<kChannels> mlp;
  SplitMatrix<kWidthStep, kWidthStep> w2_transposed;
  SplitMatrix<kChannels, kWidthStep> w3_transposed;
  WarpStagedRows<kChannels> staged[kTileWarps];
  double bias_totals[kTileWarps][2 * kWidthStep];  // the gradients of b1, then of b2
  int invalid_flags[kTileWarps];

  __device__ __forceinline__ void fill(const AttentionInputs<float>& in) {
    bias_totals[warp_id()][lane_id()] = 0;
    mlp.fill(in);
    w2_transposed.template fill<kTileWarps>(
        [&](int row, int column) { return in.w2[column * kWidthStep + row]; });
    w3_transposed.template fill<kTileWarps>([&](int row, int column) {
      return get_group_channels<kChannels>(in).contains(row) ? get_group_weight<kChannels>(in, column, row)
                                                             : 0.0f;
    });
  }
};

// What one step's edges need from their centers.
template <int kChannels>
struct Centers {
  RowPair rows;
  HiddenFragment packed_keys;
  Fragment<kChannels> inverse_totals, grad_outputs, outputs;
};

template <class Tile, int kChannels>
class BackwardWarp {
  using ChannelFragment = Fragment<kChannels>;

 public:
  __device__ __forceinline__ BackwardWarp(const EdgeAttentionBackward<float>& args, const Tiling& tiling,
                                          const BackwardWorkspace& workspace, SharedMemory<kChannels>& shared)
      : args_(args),
        tiling_(tiling),
        workspace_(workspace),
        shared_(shared),
        staged_(shared.staged[warp_id()]),
        channels_(get_group_channels<kChannels>(args.inputs)) {}

  __device__ __forceinline__ void backpropagate_tile(int tile_index) {
    const AttentionInputs<float>& in = args_.inputs;
    const auto key_columns = get_key_columns();
    Tile tile(in, tiling_, tile_index);
    HiddenFragment keys = key_columns.load(in.keys, tile.rows, in.key_format), grad_keys = {};
    const ChannelFragment packed_values = channels_.load(in.values, tile.rows, in.value_format);
    ChannelFragment grad_values = {};
    Centers<kChannels> centers = load_centers(tile, 0);
    keys = key_columns.decode(keys, in.key_format);
    staged_.store(channels_.decode(packed_values, in.value_format), kValues<kChannels>);

#pragma unroll 1
    for (int step = 0; step < tile.step_count; ++step) {
      const RowPair center_rows = centers.rows;
      const HiddenFragment first_hidden =
          shared_.mlp.run_first_layer(keys, key_columns.decode(centers.packed_keys, in.key_format));
      const HiddenFragment second_hidden = shared_.mlp.run_second_layer(first_hidden);
      const ChannelFragment grad_logits = backpropagate_softmax(
          shared_.mlp.compute_logits(second_hidden, center_rows.is_active), centers, grad_values);

      __syncwarp();
      HiddenFragment key_terms = backpropagate_mlp(first_hidden, second_hidden, grad_logits);
      RowPair term_rows;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        // The two terms of a self edge cancel.
        const bool has_term = Tile::kIsWindow ? step > 0 && center_rows.is_active[half]
                                              : center_rows.indices[half] != tile.rows.indices[half];
        term_rows.indices[half] = get_term_row(tile, half, tile.get_entry(half, step));
        term_rows.is_active[half] = has_term;
#pragma unroll
        for (int unit = 0; unit < HiddenFragment::kLaneColumns; ++unit) {
          if (has_term) grad_keys.at[half][unit] += key_terms.at[half][unit];
        }
      }
      const bool exchanges_terms = Tile::kIsWindow && workspace_.edge_count == 0;
      if (exchanges_terms) {
        if constexpr (Tile::kIsWindow) staged_.store(key_terms, kKeyTerms, get_center_tile_rows(tile, step));
      } else {
        key_columns.store(key_terms, workspace_.key_terms, term_rows);
      }
      __syncwarp();
      if (exchanges_terms && step > 0) {
        key_terms = staged_.template load<kWidthStep>(kKeyTerms);
        key_terms.for_each([&](int half, int unit) { grad_keys.at[half][unit] -= key_terms.at[half][unit]; });
      }
      centers = load_centers(tile, step + 1);
      grad_w2_.add(staged_, kFirstHidden, kGradSecondHidden);
      grad_w3_.add(staged_, kSecondHidden, kGradLogits);
      if ((tile.step_count - step) % kStepsPerBiasFlush == 1) flush_bias_gradients();
    }

    channels_.store(grad_values, args_.grad_values, tile.rows, in.value_format);
    store_key_gradients(tile, grad_keys);
  }

  // Leaves this warp's partial sums at the start of its staged rows.
  __device__ __forceinline__ void stage_partial_sums() {
    static_assert(sizeof(staged_.data) >= sizeof(float) * get_partial_size(kChannels));
    __syncwarp();
    grad_w2_.store(staged_.data + kPartialW2, kWidthStep, 1);
    grad_w3_.store(staged_.data + kPartialW3, 1, kWidthStep);
    staged_.data[lane_id() < kWidthStep ? lane_id() : kPartialB2 + lane_id() - kWidthStep] =
        float(shared_.bias_totals[warp_id()][lane_id()]);
  }

 private:
  __device__ __forceinline__ Centers<kChannels> load_centers(Tile& tile, int step) const {
    const RowPair rows = tile.advance_to(step);
    return {rows, get_key_columns().load(args_.inputs.keys, rows, args_.inputs.key_format),
            channels_.load(args_.statistics, rows), channels_.load(args_.grad_output, rows),
            channels_.load(workspace_.saved_output, rows)};
  }

  // Adds to `grad_values`, and returns the gradient of the logits.
  __device__ __forceinline__ ChannelFragment backpropagate_softmax(const ChannelFragment& logits,
                                                                   const Centers<kChannels>& centers,

                                                                   ChannelFragment& grad_values) const {
    const ChannelFragment weights =
        compute_weights(logits, centers.inverse_totals, channels_, centers.rows,
                        args_.statistics + tiling_.row_count * channels_.column_count);
    const ChannelFragment values = staged_.template load<kChannels>(kValues<kChannels>);
    ChannelFragment grad_logits;
    logits.for_each([&](int half, int element) {
      const float term = weights.at[half][element] * centers.grad_outputs.at[half][element];
      grad_values.at[half][element] += term;
      grad_logits.at[half][element] =
          logit_gradient(term, values.at[half][element], centers.outputs.at[half][element]);
    });
    return grad_logits;
  }

  // Stages the factors of the weight gradients, adds to the bias gradients, and returns the key terms.
  __device__ __forceinline__ HiddenFragment backpropagate_mlp(const HiddenFragment& first_hidden,
                                                              const HiddenFragment& second_hidden,
                                                              const ChannelFragment& grad_logits) {
    staged_.store(first_hidden, kFirstHidden);
    staged_.store(second_hidden, kSecondHidden);
    staged_.store(grad_logits, kGradLogits);
    const HiddenFragment grad_second_hidden =
        backpropagate_relu(second_hidden, shared_.mlp.min_activations[get_lane_in_group()],
                           shared_.w3_transposed.multiply(grad_logits), grad_biases_ + 4);
    staged_.store(grad_second_hidden, kGradSecondHidden);
    return backpropagate_relu(first_hidden, {}, shared_.w2_transposed.multiply(grad_second_hidden),
                              grad_biases_);
  }

  static __device__ __forceinline__ HiddenFragment backpropagate_relu(const HiddenFragment& activations,
                                                                      FloatVector<4> minimum,
                                                                      HiddenFragment gradients,
                                                                      float* grad_bias) {
    gradients.for_each([&](int half, int unit) {
      if (activations.at[half][unit] <= minimum.at[unit]) gradients.at[half][unit] = 0;
      if (half) grad_bias[unit] += gradients.at[0][unit] + gradients.at[1][unit];
    });
    return gradients;
  }

  __device__ __forceinline__ unsigned get_term_row(const Tile& tile, int half, unsigned entry) const {
    return workspace_.get_term_row(tiling_, blockIdx.y, entry, tile.instances[half]);
  }

  // Where this step's centers are in a tile of whole windows. A row past the end maps to itself.
  static __device__ __forceinline__ RowPair get_center_tile_rows(const Tile& tile, int step) {
    RowPair tile_rows = tile.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int offset = tile.rows.is_active[half] ? tile.get_node_offset(half, step) : 0;
      tile_rows.indices[half] = get_row_group() + 8 * half + offset;
    }
    return tile_rows;
  }

  __device__ __forceinline__ void store_key_gradients(const Tile& tile,
                                                      const HiddenFragment& grad_keys) const {
    if (Tile::kIsWindow && !workspace_.key_terms) {
      return get_key_columns().store(grad_keys, args_.grad_keys, tile.rows, args_.inputs.key_format);
    }
    RowPair term_rows = tile.rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      term_rows.indices[half] = get_term_row(tile, half, workspace_.edge_count + tile.nodes[half]);
    }
    get_key_columns().store(grad_keys, workspace_.key_terms, term_rows);
  }

  // Adds up the row groups' recent bias gradients. Each exchange halves the sums that a lane holds, and row
  // group g ends with element g % 4 of layer g / 4.
  __device__ __forceinline__ void flush_bias_gradients() {
#pragma unroll
    for (int count = 4; count > 0; count /= 2) {
      const bool keeps_upper = get_row_group() & count;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float lower = grad_biases_[i], upper = grad_biases_[i + count];
        grad_biases_[i] = (keeps_upper ? upper : lower) +
                          __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, 4 * count);
      }
    }
    const int index = get_row_group() / 4 * kWidthStep + HiddenFragment::get_column(get_row_group() % 4);
    shared_.bias_totals[warp_id()][index] += grad_biases_[0];
#pragma unroll
    for (float& sum : grad_biases_) sum = 0;
  }

  const EdgeAttentionBackward<float>& args_;
  const Tiling& tiling_;
  const BackwardWorkspace& workspace_;
  SharedMemory<kChannels>& shared_;
  WarpStagedRows<kChannels>& staged_;
  const ColumnRange<kChannels> channels_;
  OuterProductSum<kWidthStep> grad_w2_;
  OuterProductSum<kChannels> grad_w3_;
  float grad_biases_[8] = {};  // the lane's four units of b1, then of b2
};

template <class Tile, int kChannels>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<kChannels>)
    backpropagate_on_tensor_cores(EdgeAttentionBackward<float> args, Tiling tiling,
                                  BackwardWorkspace workspace) {
  MESHATTN_SHARED(SharedMemory<kChannels>, shared, 1);
  shared->fill(args.inputs);
  __syncthreads();

  BackwardWarp<Tile, kChannels> warp(args, tiling, workspace, *shared);
  tiling.for_each_tile([&](int tile_index) { warp.backpropagate_tile(tile_index); });
  warp.stage_partial_sums();

  const int block = blockIdx.y * gridDim.x + blockIdx.x, block_count = gridDim.x * gridDim.y;
  if constexpr (!Tile::kIsWindow) {
    // A block's last warps have the fewest tiles, so they get the first nodes.
    const int thread_index = ((kTileWarps - 1 - warp_id()) * block_count + block) * kWarpSize + lane_id();
    const bool is_valid = fill_reverse_entries(args.inputs, workspace.reverse_entries, thread_index,
                                               block_count * kTileThreads);
    const bool has_fault = __any_sync(kAllLanes, !is_valid);
    if (lane_id() == 0) shared->invalid_flags[warp_id()] = has_fault;
  }
  __syncthreads();

  constexpr int kPartialSize = get_partial_size(kChannels);
  for (int index = threadIdx.x; index < kPartialSize; index += kTileThreads) {
    float sum = 0;
    for (const auto& staged : shared->staged) sum += staged.data[index];
    workspace.partial_sums[int64_t(block) * kPartialSize + index] = sum;
  }
  if (!Tile::kIsWindow && threadIdx.x == 0) {
    int block_flag = 0;
    for (int flag : shared->invalid_flags) block_flag |= flag;
    workspace.invalid_flags[block] = block_flag;
  }
}

// The rows in a tile of whole windows, or 0 if the key terms go through global memory.
int get_window_tile_rows(const AttentionInputs<float>& in) {
  const int tile_rows = in.offsets ? 0 : int(kFragmentRows / in.nodes * in.nodes);
  return tile_rows >= kMinWindowTileRows ? tile_rows : 0;
}

int64_t get_stored_edge_count(const AttentionInputs<float>& in) {
  if (in.offsets) return in.neighbour_count;
  return get_window_tile_rows(in) ? 0 : in.nodes * in.nodes;
}

}  // namespace

double get_key_term_bytes(const AttentionInputs<float>& in) {
  return double(get_stored_edge_count(in) + in.nodes) * in.batch * in.sites * get_group_count(in.channels) *
         kWidthStep * sizeof(float);
}

void run_on_tensor_cores(const EdgeAttentionBackward<float>& args, const Context& context) {
  const AttentionInputs<float>& in = args.inputs;
  const int window_tile_rows = get_window_tile_rows(in), edge_count = int(get_stored_edge_count(in));
  const Tiling tiling(in, window_tile_rows ? window_tile_rows : kFragmentRows);
  dispatch_shape(in, [&](auto shape) {
    constexpr int kChannels = decltype(shape)::kChannels;
    const dim3 grid = tiling.get_grid(in.channels, kResidentBlocks<kChannels>, context);
    const int64_t block_count = grid.x * grid.y;
    const bool needs_key_terms = !window_tile_rows || grid.y > 1;
    const BackwardWorkspace workspace = in_scratch(context, [&](Arena& arena) {
      return BackwardWorkspace{
          needs_key_terms ? arena.take<float>(int64_t(get_key_term_bytes(in)) / sizeof(float)) : nullptr,
          arena.take<float>(block_count * get_partial_size(kChannels)),
          arena.take<int>(in.neighbour_count),
          arena.take<int>(block_count),
          edge_count,
          args.statistics + 2 * row_count(in) * in.channels,
          kChannels,
          int(grid.y),
          int(grid.x)};
    });
    launch(backpropagate_on_tensor_cores<typename decltype(shape)::Tile, kChannels>, {grid, kTileThreads},
           context, args, tiling, workspace);
    launch_reduction(args, tiling, workspace, context);
  });
}

}  // namespace meshattn::cuda
