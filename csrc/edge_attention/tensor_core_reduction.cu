// The second kernel of the tensor-core backward pass. Every sum has a fixed order, so results repeat bit for
// bit.
#include "edge_attention/backward_workspace.cuh"
#include "edge_attention/partial_sums.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kVectorsPerKey = kWidthStep / 4;

struct Reduction {
  EdgeAttentionBackward<float> args;
  Tiling tiling;
  BackwardWorkspace workspace;
  int parameter_blocks;
  int part_bits;  // 2^part_bits threads divide the groups of one vector of a key

  // The whole block calls this.
  __device__ __forceinline__ bool is_ring_invalid() const {
    if (!args.inputs.offsets) return false;
    constexpr int kWarps = kReductionThreads / kWarpSize;
    MESHATTN_SHARED(int, warp_flags, kWarps);
    int flag = 0;
    for (int block = threadIdx.x; block < workspace.group_count * workspace.group_blocks;
         block += kReductionThreads) {
      flag |= workspace.invalid_flags[block];
    }
    flag = __any_sync(kAllLanes, flag);
    if (lane_id() == 0) warp_flags[warp_id()] = flag;
    __syncthreads();
    return __any_sync(kAllLanes, warp_flags[lane_id() % kWarps]);
  }

  __device__ __forceinline__ void reduce_parameters() const {
    const int parameter = blockIdx.x * kParametersPerBlock + threadIdx.x % kParametersPerBlock;
    const int partial_size = get_partial_size(workspace.group_width), group_size = partial_size - kPartialW3;
    const bool is_w3 = parameter >= kPartialW3;
    const int group = is_w3 ? (parameter - kPartialW3) / group_size : 0;
    const float* first_sum = workspace.partial_sums + int64_t(group) * workspace.group_blocks * partial_size +
                             parameter - group * group_size;
    const float sum = add_partial_sums(
        first_sum, workspace.group_blocks * (is_w3 ? 1 : workspace.group_count), partial_size);
    const bool is_invalid = is_ring_invalid();
    if (threadIdx.x < kParametersPerBlock) parameter_gradient(args, parameter) = is_invalid ? NAN : sum;
  }

  __device__ __forceinline__ void reduce_keys() const {
    const AttentionInputs<float>& in = args.inputs;
    const int thread_index = (blockIdx.x - parameter_blocks) * kReductionThreads + threadIdx.x;
    const int unit = thread_index % kVectorsPerKey * 4, part_count = 1 << part_bits;
    const int part = thread_index / kVectorsPerKey & (part_count - 1);
    const unsigned position = thread_index / kVectorsPerKey >> part_bits;
    const int node = position / tiling.instance_count, instance = position % tiling.instance_count;
    const bool is_in_range = node < tiling.node_count;

    float sums[4] = {};
    if (is_in_range) {
      for (int group = part; group < workspace.group_count; group += part_count) {
        add_key_terms(sums, group, node, instance, unit);
      }
    }
    for (int distance = kVectorsPerKey; distance < kVectorsPerKey * part_count; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }

    const bool is_invalid = is_ring_invalid();
    if (!is_in_range || part > 0) return;
    const int64_t row = tiling.get_first_row(instance) + node * tiling.site_count;
    if (is_invalid) {
#pragma unroll
      for (float& sum : sums) sum = NAN;
      for (int channel = unit / 4; channel < in.channels; channel += kVectorsPerKey) {
        store_element(args.grad_values, row * in.channels + channel, in.value_format, NAN);
      }
    }
    store_four_elements(args.grad_keys, row * kWidthStep + unit, in.key_format, sums);
  }

 private:
  __device__ __forceinline__ void add_key_terms(float (&sums)[4], int group, int node, int instance,
                                                int unit) const {
    constexpr int kBatchSize = 8;  // independent loads in flight
    const auto load_term = [&](int entry) {
      if (entry < 0) return float4{0, 0, 0, 0};
      const int64_t row = workspace.get_term_row(tiling, group, entry, instance);
      return *reinterpret_cast<const float4*>(workspace.key_terms + row * kWidthStep + unit);
    };
    const auto add_term = [&](float4 term, float sign) {
      sums[0] += sign * term.x, sums[1] += sign * term.y, sums[2] += sign * term.z, sums[3] += sign * term.w;
    };
    const float4 own_sum = load_term(workspace.edge_count + node);
    const Span entries = workspace.edge_count ? entries_of(args.inputs, node) : Span{0, 0};
    for (int first = int(entries.begin); first < entries.end; first += kBatchSize) {
      int reverse_entries[kBatchSize];
      float4 terms[kBatchSize];
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) {
        reverse_entries[i] = first + i < int(entries.end) ? get_reverse_entry(node, first + i) : -1;
      }
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) terms[i] = load_term(reverse_entries[i]);
#pragma unroll
      for (int i = 0; i < kBatchSize; ++i) add_term(terms[i], -1);
    }
    add_term(own_sum, 1);
  }

  // In a window `entry` is a step, and the result is the entry of the node that reaches `node` at that step.
  __device__ __forceinline__ int get_reverse_entry(int node, int entry) const {
    if (args.inputs.offsets) return workspace.reverse_entries[entry];
    const int source = node >= entry ? node - entry : node - entry + tiling.node_count;
    return entry ? source * tiling.node_count + entry : -1;
  }
};

__global__ void __launch_bounds__(kReductionThreads) reduce_gradients(Reduction reduction) {
  if (int(blockIdx.x) < reduction.parameter_blocks) {
    reduction.reduce_parameters();
  } else {
    reduction.reduce_keys();
  }
}

}  // namespace

void launch_reduction(const EdgeAttentionBackward<float>& args, const Tiling& tiling,
                      const BackwardWorkspace& workspace, const Context& context) {
  int part_bits = 0;
  while (2 << part_bits <= smaller(workspace.group_count, kWarpSize / kVectorsPerKey)) ++part_bits;
  const int parameter_blocks = int(ParameterLayout(args.inputs).size / kParametersPerBlock);
  const int64_t key_threads =
      workspace.key_terms ? int64_t(tiling.row_count) * kVectorsPerKey << part_bits : 0;
  const dim3 grid(parameter_blocks + ceil_divide(key_threads, kReductionThreads));
  launch(reduce_gradients, {grid, kReductionThreads}, context,
         Reduction{args, tiling, workspace, parameter_blocks, part_bits});
}

}  // namespace meshattn::cuda
