// The forward pass in one cooperative launch (fused.h).
#include "soft_correspondence/fused_points.cuh"
#include "soft_correspondence/fused_tile.cuh"

namespace meshattn::cuda::fused_sinkhorn {
namespace {

struct ForwardArguments {
  Layout layout;
  PartialProduct products[2];
  float* matches[2];
};

// A partial log-sum-exp is (peak, sum of exp2(term - peak)).
__device__ __forceinline__ float2 merge_log_sums(float2 first, float2 second) {
  const float peak = fmaxf(first.x, second.x);
  return {peak, first.y * fast_exp2(first.x - peak) + second.y * fast_exp2(second.x - peak)};
}

// Merges the partial results of `step`, which must be the latest step of its side.
__device__ __forceinline__ Normalizer merge_normalizer(const Layout& layout, int problem, int step, int point,
                                                       bool writes_history) {
  constexpr int kLoadCount = 12;
  const Axis& axis = layout.get_axis(step);
  if (step == 0 || point >= axis.count) return layout.load_normalizer(problem, step, point);
  float2 total = {-kLargestFinite<float>, 0};
#pragma unroll 1
  for (int first = 0; first < axis.partial_count; first += kLoadCount) {
    float2 partials[kLoadCount];
    float peak = total.x;
#pragma unroll
    for (int index = 0; index < kLoadCount; ++index) {
      partials[index] = first + index < axis.partial_count
                            ? axis.partials[axis.get_partial_index(problem, first + index, point)]
                            : float2{total.x, 0};
      peak = fmaxf(peak, partials[index].x);
    }
    total = {peak, total.y * fast_exp2(total.x - peak)};
#pragma unroll
    for (const float2& partial : partials) total.y += partial.y * fast_exp2(partial.x - peak);
  }
  const Normalizer normalizer = {total.x, 1 / total.y};
  if (writes_history) layout.get_history(problem, step)[point] = normalizer;
  return normalizer;
}

__device__ __forceinline__ void run_step(const Layout& layout, const Tile& tile, int step) {
  const int side = get_side(step);
  TileVectors& vectors = tile.vectors;
  tile.for_each_point(1 - side, [&](int index, int point) {
    const bool writes_history = tile.get_range(side).first == 0;
    vectors.set_potential(
        index, merge_normalizer(layout, tile.problem, step - 1, point, writes_history).compute_potential());
  });
  const auto reduce_group = [&](const float (&logits)[kGroupSize], int, int first_other) {
    const float *exponents = vectors.exponents + first_other, *factors = vectors.factors + first_other;
    float peak = -kLargestFinite<float>, sums[4] = {};
#pragma unroll
    for (int other = 0; other < kGroupSize; ++other) peak = fmaxf(peak, logits[other] + exponents[other]);
    peak = ceilf(peak);
#pragma unroll
    for (int other = 0; other < kGroupSize; ++other) {
      sums[other % 4] += compute_weight(logits[other], exponents[other], peak) * factors[other];
    }
    return float2{peak, (sums[0] + sums[1]) + (sums[2] + sums[3])};
  };
  tile.reduce(side, reduce_group, [](float2 first, float2 second) { return merge_log_sums(first, second); });
}

// Multiplies the unnormalized plan of `step` by the other side's values.
__device__ __forceinline__ void apply_plan(const ForwardArguments& args, const Tile& tile, int step) {
  const Layout& layout = args.layout;
  const int side = get_side(step);
  TileVectors& vectors = tile.vectors;
  __syncthreads();
  tile.for_each_point(side, [&](int index, int point) {
    const bool writes_history = step == layout.step_count && tile.get_range(1 - side).first == 0;
    vectors.peaks[index] = merge_normalizer(layout, tile.problem, step, point, writes_history).peak;
  });
  tile.for_each_point(1 - side, [&](int index, int point) {
    vectors.set_potential(index, layout.load_normalizer(tile.problem, step - 1, point).compute_potential());
  });
  if (args.products[side].width == 0) return;
  tile.multiply(
      side, layout.packed_values[1 - side], args.products[side], [&](float logit, int index, int other) {
        return compute_weight(logit, vectors.exponents[other], vectors.peaks[index]) * vectors.factors[other];
      });
}

__device__ __forceinline__ void store_matches(const ForwardArguments& args, int problem, int part, int side) {
  const Layout& layout = args.layout;
  const Axis& axis = layout.tilings[1].axes[side];
  const int channel_count = layout.channel_counts[1 - side];
  for_each_point(layout, axis, side, part, [&](int point) {
    if (point >= axis.count) return;
    const bool is_valid = side == 1 || layout.get_source_row(problem, point) >= 0;
    float* matches = args.matches[side] + (int64_t(problem) * axis.count + point) * channel_count;
    for_each_channel(
        channel_count,
        [&](ProductSum& sum, int first) {
          sum.add_partials(args.products[side], axis, problem, point, first);
        },
        [&](int channel, float product, float weight_sum) {
          matches[channel] = is_valid ? product / weight_sum : NAN;
        });
  });
}

__global__ void __launch_bounds__(kThreadCount, 1)
    run_sinkhorn_forward(const __grid_constant__ ForwardArguments args) {
  MESHATTN_DYNAMIC_SHARED(float4, shared);
  FrameStorage& storage = *reinterpret_cast<FrameStorage*>(shared);
  const Layout& layout = args.layout;
  compute_moments(layout, storage);
  sync_grid();
  pack_inputs(layout, storage, true);
  sync_grid();
  TileIterator tiles{layout, *reinterpret_cast<TileVectors*>(shared)};
  // The iteration after the last step applies the plans.
  for (int step = 1; step <= layout.step_count + 1; ++step) {
    tiles.for_each_tile(layout.get_tiling_index(smaller(step, layout.step_count)), [&](const Tile& tile) {
      if (step <= layout.step_count) return run_step(layout, tile, step);
      for (int plan = layout.output_step; plan <= layout.step_count; ++plan) apply_plan(args, tile, plan);
    });
    sync_grid();
  }
  for_each_part(layout, [&](int problem, int part) {
#pragma unroll 1
    for (int side = 0; side < 2; ++side) store_matches(args, problem, part, side);
  });
}

}  // namespace

bool is_supported(const SinkhornInputs<float>& inputs, const Context& context) {
  constexpr int64_t kMaxCount = 1 << 22;  // keeps task and point indices within 32 bits
  const int64_t point_count = larger(larger(inputs.x_count, inputs.y_count), inputs.landmark_count);
  return inputs.dimension <= kMaxDimension &&
         larger(larger(inputs.batch, inputs.rounds), point_count) <= kMaxCount &&
         has_tensor_cores(run_sinkhorn_forward, context);
}

void launch_pass(const SoftCorrespondence<float>& args, const Context& context) {
  ForwardArguments arguments = {create_layout(args.inputs, args.outputs.history, context),
                                {},
                                {args.outputs.x_matches, args.outputs.y_matches}};
  Layout& layout = arguments.layout;
  in_scratch(context, [&](Arena& arena) {
    allocate_workspace(layout, arena);
    for (int side = 0; side < 2; ++side) {
      arguments.products[side] = PartialProduct::allocate(arena, layout.batch, layout.tilings[1].axes[side],
                                                          layout.channel_counts[1 - side]);
    }
  });
  launch(run_sinkhorn_forward, get_launch_shape(layout, context), context, arguments);
}

}  // namespace meshattn::cuda::fused_sinkhorn
