// The general backward pass, which recomputes the softmax's statistics.
//
// A block visits its rows' edges twice: with the rows as centres, for the parameters' gradients, and
// reversed, to gather what other centres send them. So it writes only its own rows and its own partial sums.
#include "edge_attention/general_forward.cuh"
#include "edge_attention/partial_sums.cuh"
#include "edge_attention/variants.cuh"

namespace meshattn::cuda {
namespace {

constexpr int64_t kPartialSumBytes = 64 << 20;

// What an edge needs from its centre's softmax, each like the values.
template <class T>
struct Statistics {
  const T* grad_output;
  T *largest, *scaled_gradient, *output;

  __device__ void operator()(int64_t element, const OnlineSoftmax<T>& softmax) const {
    largest[element] = softmax.largest;
    scaled_gradient[element] = grad_output[element] / softmax.total;
    output[element] = softmax.output();
  }
};

template <class T>
struct Workspace {
  Statistics<T> statistics;
  T *w2_transposed, *w3_transposed;  // the second has its channels padded with zeros to whole quads
  T* partial_sums;                   // (blocks, partial_size)
  int64_t partial_size;
};

template <class T>
__global__ void transpose_weights(AttentionInputs<T> in, Workspace<T> workspace) {
  const int64_t index = global_thread_id(), other = index / in.second_width, unit = index % in.second_width;
  if (other < in.first_width) workspace.w2_transposed[unit * in.first_width + other] = in.w2[index];
  if (other < round_up(in.channels, 4)) {
    workspace.w3_transposed[index] = other < in.channels ? in.w3[unit * in.channels + other] : T(0);
  }
}

template <class T>
struct BackwardBlock {
  const EdgeAttentionBackward<T>& args;
  const Workspace<T>& workspace;
  EdgeBlock<T>& block;
  SlotRows<T> grad_second, grad_logits;
  T* sums;

  template <Role role>
  __device__ __forceinline__ void visit_edges() const {
    // Even a tile with no edges has a round, which writes its zeros.
    for (int64_t edge = 0; edge == 0 || edge < block.edges(); edge += block.plan.slots) {
      block.load_round(edge, role);
      for (int64_t channel = 0; channel < args.inputs.channels; channel += kChannelGroup) {
        const ChannelLanes lanes(channel, args.inputs.channels);
        backpropagate_softmax<role>(lanes);
        __syncthreads();
        backpropagate_last_layer<role>(channel, lanes.width);
        __syncthreads();
      }
      backpropagate_hidden_layers<role>();
      gather_key_gradients<role>();
    }
  }

 private:
  template <Role role>
  __device__ __forceinline__ void backpropagate_softmax(const ChannelLanes& lanes) const {
    const AttentionInputs<T>& in = args.inputs;
    const Statistics<T>& statistics = workspace.statistics;
    for (int row = lanes.row; row < block.rows; row += lanes.rows_at_once) {
      const SlotSpan span = block.slots_of(row);
      const int64_t near = block.global_row(row) * in.channels + lanes.channel;
      T grad_value = 0;
      for (int slot = span.begin; slot < span.end; ++slot) {
        const int64_t far_row = block.index.far_rows[slot], far = far_row * in.channels + lanes.channel;
        T grad_logit = 0;
        if (far_row >= 0 && lanes.has_channel) {
          const int64_t center = role == Role::centre ? near : far,
                        neighbor = role == Role::centre ? far : near;
          const T logit = compute_logit(in, block.second_hidden[slot], lanes.channel);
          const T gradient =
              relative_weight<T>(logit, statistics.largest[center]) * statistics.scaled_gradient[center];
          grad_value += gradient;
          grad_logit = logit_gradient(gradient, in.values[neighbor], statistics.output[center]);
        }
        grad_logits[slot][lanes.lane] = grad_logit;
      }
      if (role == Role::neighbour && lanes.has_channel) {
        args.grad_values[near] = grad_value + (block.round_begin > 0 ? args.grad_values[near] : T(0));
      }
    }
  }

  template <Role role>
  __device__ __forceinline__ void backpropagate_last_layer(int64_t first_channel, int channels) const {
    const int slot = threadIdx.x, width = grad_second.width;
    if (slot < block.slots) {
      const T* weights = workspace.w3_transposed + first_channel * width;
      multiply_row(grad_logits[slot], channels, weights, width, [&](int unit, Quad<T> gradients) {
        const Quad<T> earlier = first_channel > 0 ? quad(grad_second[slot] + unit) : Quad<T>{};
        const Quad<T> activations = quad(block.second_hidden[slot] + unit);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          gradients.at[i] = earlier.at[i] + relu_gradient(activations.at[i], gradients.at[i]);
        }
        quad(grad_second[slot] + unit) = gradients;
      });
    }
    if constexpr (role == Role::centre) {
      add_outer_products(grad_logits, channels, block.second_hidden, block.slots,
                         sums + ParameterLayout(args.inputs).w3 + first_channel * width);
    }
  }

  // Leaves the gradient before the first ReLU in place of its activations.
  template <Role role>
  __device__ __forceinline__ void backpropagate_hidden_layers() const {
    const SlotRows<T> first = block.first_hidden;
    if constexpr (role == Role::centre) {
      const ParameterLayout layout(args.inputs);
      add_outer_products(first, first.width, grad_second, block.slots, sums + layout.w2);
      add_column_sums(grad_second, block.slots, sums + layout.b2);
      __syncthreads();
    }
    const int slot = threadIdx.x;
    if (slot < block.slots) {
      multiply_row(grad_second[slot], grad_second.width, workspace.w2_transposed, first.width,
                   [&](int unit, Quad<T> gradients) {
                     const Quad<T> activations = quad(first[slot] + unit);
#pragma unroll
                     for (int i = 0; i < 4; ++i)
                       gradients.at[i] = relu_gradient(activations.at[i], gradients.at[i]);
                     quad(first[slot] + unit) = gradients;
                   });
    }
    __syncthreads();
    if constexpr (role == Role::centre) add_column_sums(first, block.slots, sums);
  }

  template <Role role>
  __device__ __forceinline__ void gather_key_gradients() const {
    const int width = block.first_hidden.width;
    for (int item = 4 * threadIdx.x; item < block.rows * width; item += 4 * blockDim.x) {
      const int row = item / width, unit = item % width;
      const int64_t near_row = block.global_row(row);
      const SlotSpan span = block.slots_of(row);
      Quad<T> sum = {};
      for (int slot = span.begin; slot < span.end; ++slot) {
        if (block.index.far_rows[slot] == near_row) continue;
        const Quad<T> terms = quad(block.first_hidden[slot] + unit);
#pragma unroll
        for (int i = 0; i < 4; ++i) sum.at[i] += terms.at[i];
      }
      T* destination = args.grad_keys + near_row * width + unit;
      Quad<T> total = role == Role::centre && block.round_begin == 0 ? Quad<T>{} : quad(destination);
#pragma unroll
      for (int i = 0; i < 4; ++i) total.at[i] += role == Role::centre ? -sum.at[i] : sum.at[i];
      quad(destination) = total;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kEdgeThreads, 1)
    backpropagate(EdgeAttentionBackward<T> args, Workspace<T> workspace, TilePlan plan) {
  MESHATTN_SHARED(TileIndex, index, 1);
  MESHATTN_DYNAMIC_SHARED(T, shared);
  EdgeBlock<T> block(args.inputs, plan, *index, shared);
  const SlotRows<T> grad_second{block.second_hidden[plan.slots], block.second_hidden.width};
  const SlotRows<T> grad_logits{grad_second[plan.slots], kChannelGroup};
  T* sums = workspace.partial_sums + blockIdx.x * workspace.partial_size;
  for (int64_t sum = threadIdx.x; sum < workspace.partial_size; sum += blockDim.x) sums[sum] = 0;

  const BackwardBlock<T> backward{args, workspace, block, grad_second, grad_logits, sums};
  for (int64_t tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    block.open_tile(tile);
    backward.template visit_edges<Role::centre>();
    backward.template visit_edges<Role::neighbour>();
  }
}

template <class T>
__global__ void reduce_parameters(EdgeAttentionBackward<T> args, Workspace<T> workspace, int blocks) {
  const int64_t parameter = int64_t(blockIdx.x) * kParametersPerBlock + threadIdx.x % kParametersPerBlock;
  const T sum = add_partial_sums(workspace.partial_sums + parameter, blocks, workspace.partial_size);
  if (threadIdx.x < kParametersPerBlock) parameter_gradient(args, parameter) = sum;
}

}  // namespace

template <class T>
void run_general(const EdgeAttentionBackward<T>& args, const Context& context) {
  const AttentionInputs<T>& in = args.inputs;
  const TilePlan plan =
      plan_tiles(in, SlotRows<T>::pitch(in.second_width) + SlotRows<T>::pitch(kChannelGroup), context);
  const ParameterLayout layout(in);
  const int64_t w2_size = in.first_width * in.second_width,
                w3_size = round_up(in.channels, 4) * in.second_width;
  const int64_t partial_size = layout.w3 + w3_size, elements = row_count(in) * in.channels;
  const int blocks = int(smaller(smaller(plan.tiles, ceil_divide(kPartialSumBytes, partial_size * sizeof(T))),
                                 int64_t(kResidentThreads / kEdgeThreads) * multiprocessor_count(context)));

  T* statistics = context.scratch<T>(3 * elements);
  T* weights = context.scratch<T>(w2_size + w3_size + blocks * partial_size);
  const Workspace<T> workspace{
      {args.grad_output, statistics, statistics + elements, statistics + 2 * elements},
      weights,
      weights + w2_size,
      weights + w2_size + w3_size,
      partial_size};

  launch(transpose_weights<T>, thread_per_item(larger(w2_size, w3_size)), context, in, workspace);
  launch_attend(in, workspace.statistics, context);
  launch(backpropagate<T>, {dim3(blocks), kEdgeThreads, plan.shared_bytes}, context, args, workspace, plan);
  launch(reduce_parameters<T>, {dim3(layout.size / kParametersPerBlock), kReductionThreads}, context, args,
         workspace, blocks);
}

template void run_general(const EdgeAttentionBackward<float>&, const Context&);
template void run_general(const EdgeAttentionBackward<double>&, const Context&);

}  // namespace meshattn::cuda
