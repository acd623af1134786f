// The backward pass in one cooperative launch (fused.h).
//
// With W the softmax of a step, that step adds W * (E - cotangent) to the logits' gradient. E is
// matches_gradient @ values^T in the steps of P and Q, and 0 in the others. A point's cotangent is its seed
// minus its entry of W^T @ cotangents of the next step. Only the last three steps have seeds.
//
// With landmarks, E and the values' gradient involve only the landmarks' rows.
#include "soft_correspondence/fused_points.cuh"
#include "soft_correspondence/fused_tile.cuh"

namespace meshattn::cuda::fused_sinkhorn {
namespace {

// Each step has these vectors, with padding.
enum StepVector { kExponents, kFactors, kPeaks, kScales, kSeeds, kCotangents, kStepVectorCount };

struct BackwardArguments {
  Layout layout;
  const float *matches[2], *matches_gradients[2];
  float *point_gradients[2], *value_gradients[2];
  PackedMatrix packed_gradients[2];     // of the matches
  PartialProduct value_products[2];     // W^T @ matches_gradient
  PartialProduct point_products[2][2];  // by tiling and side: the logits' gradient @ the other side's points
  float* step_vectors;                  // (batch, step_count + 1, kStepVectorCount, vector_size)
  int vector_size;
  int* landmark_ranges;  // (batch, x_count, 2): the first and last landmark that select each point
  double* dilations;     // (batch, part_count): partial gradients of a uniform scaling of both sets

  __device__ __forceinline__ float* get_vector(int problem, int step, StepVector vector) const {
    const int64_t index = (int64_t(problem) * (layout.step_count + 1) + step) * kStepVectorCount + vector;
    return step_vectors + index * vector_size;
  }

  __device__ __forceinline__ int* get_landmark_range(int problem, int point) const {
    return landmark_ranges + 2 * (int64_t(problem) * layout.tilings[0].axes[0].count + point);
  }
};

// Unpacks the history and the matches' gradients, and resets the landmark ranges.
__device__ __forceinline__ void unpack_saved_tensors(const BackwardArguments& args, int problem, int part) {
  const Layout& layout = args.layout;
  const int group_count = args.vector_size / kGroupSize;
  for (int64_t task = warp_id() * layout.part_count + part; task < (layout.step_count + 1ll) * group_count;
       task += kWarpCount * layout.part_count) {
    const int step = int(task / group_count), point = int(task % group_count) * kGroupSize + lane_id();
    const Normalizer normalizer = layout.load_normalizer(problem, step, point);
    const Potential potential = normalizer.compute_potential();
    args.get_vector(problem, step, kExponents)[point] = potential.exponent;
    args.get_vector(problem, step, kFactors)[point] = potential.factor;
    args.get_vector(problem, step, kPeaks)[point] = normalizer.peak;
    args.get_vector(problem, step, kScales)[point] = normalizer.scale;
    args.get_vector(problem, step, kSeeds)[point] = 0;
    if (layout.landmarks && step == 0 && point < layout.tilings[0].axes[0].count) {
      int* range = args.get_landmark_range(problem, point);
      range[0] = layout.tilings[1].axes[0].count, range[1] = -1;
    }
  }
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const Axis& axis = layout.tilings[1].axes[side];
    const int channel_count = layout.channel_counts[1 - side];
    for_each_point(layout, axis, side, part, [&](int point) {
      const bool is_valid = point < axis.count && (side == 1 || layout.get_source_row(problem, point) >= 0);
      const int64_t offset = (int64_t(problem) * axis.count + point) * channel_count;
      pack_channels(args.packed_gradients[side], problem, point,
                    is_valid ? args.matches_gradients[side] + offset : nullptr, channel_count);
    });
  }
}

// Loads the vectors that define the softmax of `step`. get_factor(point) multiplies a point's scale.
template <class GetFactor>
__device__ __forceinline__ void load_softmax(const BackwardArguments& args, const Tile& tile, int step,
                                             GetFactor get_factor) {
  tile.for_each_point(get_side(step), [&](int index, int point) {
    const float peak = args.get_vector(tile.problem, step, kPeaks)[point];
    const float scale = args.get_vector(tile.problem, step, kScales)[point];
    tile.vectors.peaks[index] = peak, tile.vectors.scales[index] = scale * get_factor(point);
  });
  tile.for_each_point(1 - get_side(step), [&](int index, int point) {
    tile.vectors.set_potential(index, {args.get_vector(tile.problem, step - 1, kExponents)[point],
                                       args.get_vector(tile.problem, step - 1, kFactors)[point]});
  });
}

__device__ __forceinline__ void multiply_transposed_plans(const BackwardArguments& args, const Tile& tile) {
  const TileVectors& vectors = tile.vectors;
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    if (args.value_products[side].width == 0) continue;
    __syncthreads();
    load_softmax(args, tile, args.layout.output_step + 1 - side, [](int) { return 1.0f; });
    tile.multiply(side, args.packed_gradients[1 - side], args.value_products[side],
                  [&](float logit, int index, int other) {
                    return compute_weight(logit, vectors.exponents[index], vectors.peaks[other]) *
                           vectors.factors[index] * vectors.scales[other];
                  });
  }
}

// Stores the values' gradients and the seeds, and finds the landmark ranges.
__device__ __forceinline__ void compute_seeds(const BackwardArguments& args, int problem, int part,
                                              int side) {
  const Layout& layout = args.layout;
  const Axis& axis = layout.tilings[1].axes[side];
  const int value_count = layout.channel_counts[side], match_count = layout.channel_counts[1 - side];
  for_each_point(layout, axis, side, part, [&](int point) {
    const int64_t row = int64_t(problem) * axis.count + point;
    const int source = point >= axis.count ? -1 : side ? point : layout.get_source_row(problem, point);
    double value_seed = 0, match_seed = 0;
    if (source >= 0) {
      for (int64_t index = row * match_count + get_point_lane(); index < (row + 1) * match_count;
           index += kChunkSize) {
        match_seed += double(args.matches[side][index]) * args.matches_gradients[side][index];
      }
      const PartialProduct& product = args.value_products[side];
      for_each_channel(
          smaller(value_count, product.width),
          [&](ProductSum& sum, int first) { sum.add_partials(product, axis, problem, point, first); },
          [&](int channel, float gradient, float) {
            value_seed += double(layout.values[side][row * value_count + channel]) * gradient;
            if (args.value_gradients[side])
              args.value_gradients[side][row * value_count + channel] = gradient;
          });
    }
    value_seed = warp_sum<kChunkSize>(value_seed), match_seed = warp_sum<kChunkSize>(match_seed);
    if (source < 0 || get_point_lane() != 0) return;
    const int step = layout.output_step;
    if (side == 1) {
      args.get_vector(problem, step - 1, kSeeds)[point] = float(value_seed);
      if (step < layout.step_count) args.get_vector(problem, step + 1, kSeeds)[point] = float(match_seed);
      return;
    }
    args.get_vector(problem, step, kSeeds)[point] = float(value_seed + match_seed);
    if (layout.landmarks) {
      atomicMin(args.get_landmark_range(problem, source), point);
      atomicMax(args.get_landmark_range(problem, source) + 1, point);
    }
  });
}

// Needs the partial results of reverse_step(step + 1), if that step exists.
__device__ __forceinline__ float merge_cotangent(const BackwardArguments& args, int problem, int step,
                                                 int point) {
  const Layout& layout = args.layout;
  const Axis& axis = layout.tilings[layout.get_tiling_index(step + 1)].axes[get_side(step)];
  const int partial_count = step < layout.step_count ? axis.partial_count : 0;
  float sum = 0;
#pragma unroll 6
  for (int partial = 0; partial < partial_count; ++partial) {
    sum += axis.partials[axis.get_partial_index(problem, partial, point)].x;
  }
  return args.get_vector(problem, step, kSeeds)[point] - sum;
}

// Stores the cotangents of `step`, and computes the partial results of W^T @ cotangents.
__device__ __forceinline__ void reverse_step(const BackwardArguments& args, const Tile& tile, int step) {
  const int side = 1 - get_side(step);
  const TileVectors& vectors = tile.vectors;
  load_softmax(args, tile, step, [&](int point) {
    const float cotangent = merge_cotangent(args, tile.problem, step, point);
    if (tile.get_range(side).first == 0) args.get_vector(tile.problem, step, kCotangents)[point] = cotangent;
    return cotangent;
  });
  const auto reduce_group = [&](const float (&logits)[kGroupSize], int index, int first_other) {
    const float exponent = vectors.exponents[index];
    float4 sums = {};
#pragma unroll
    for (int other = 0; other < kGroupSize; other += 4) {
      const float4 peaks = load_float4(vectors.peaks + first_other + other);
      const float4 scales = load_float4(vectors.scales + first_other + other);
      sums.x += compute_weight(logits[other], exponent, peaks.x) * scales.x;
      sums.y += compute_weight(logits[other + 1], exponent, peaks.y) * scales.y;
      sums.z += compute_weight(logits[other + 2], exponent, peaks.z) * scales.z;
      sums.w += compute_weight(logits[other + 3], exponent, peaks.w) * scales.w;
    }
    return float2{((sums.x + sums.y) + (sums.z + sums.w)) * vectors.factors[index], 0};
  };
  tile.reduce(side, reduce_group, [](float2 first, float2 second) { return float2{first.x + second.x, 0}; });
}

// Adds one step's term to the gradients of the strip at (top, left). `cotangents` starts at the tile's first
// point of kSide.
template <int kSide>
__device__ __forceinline__ void add_step_gradient(const BackwardArguments& args, const Tile& tile, int step,
                                                  const float* cotangents, int top, int left,
                                                  Strip& gradients) {
  const Layout& layout = args.layout;
  Strip products[1] = {};
  if (step >= layout.output_step) {
    const PackedMatrix& rows = kSide ? layout.packed_values[0] : args.packed_gradients[0];
    const PackedMatrix& columns = kSide ? args.packed_gradients[1] : layout.packed_values[1];
    const int first_row = tile.rows.first + top, first_column = tile.columns.first + left;
    const int channel_count = layout.channel_counts[1 - kSide];
    if (is_narrow(channel_count)) {
      add_narrow_terms(products, rows, columns, channel_count, tile.problem, first_row, first_column,
                       [](float x, float y, float sum) { return fmaf(x, y, sum); });
    } else {
      add_dot_products(products, rows, columns, tile.problem, first_row, first_column);
    }
  }
  const int lane = lane_id(), row = top + lane / 4, column = left + lane % 4 * 2;
  // Returns the entries of a vector of `side` for this lane's two rows or columns of a fragment.
  const auto load_pair = [&](const float* vector, int side, int fragment) {
    return side ? load_float2(vector + column + kFragmentColumns * fragment)
                : float2{vector[row], vector[row + 8]};
  };
  const auto select_entry = [](float2 pair, int side, int entry) {
    return (side ? entry % 2 : entry / 2) ? pair.y : pair.x;
  };
  const int first = tile.get_range(kSide).first, first_other = tile.get_range(1 - kSide).first;
  const float* exponents = args.get_vector(tile.problem, step - 1, kExponents) + first_other;
  const float* factors = args.get_vector(tile.problem, step - 1, kFactors) + first_other;
  const float* peaks = args.get_vector(tile.problem, step, kPeaks) + first;
  const float* scales = args.get_vector(tile.problem, step, kScales) + first;
#pragma unroll
  for (int fragment = 0; fragment < 4; ++fragment) {
    const float2 exponent = load_pair(exponents, 1 - kSide, fragment);
    const float2 factor = load_pair(factors, 1 - kSide, fragment);
    const float2 peak = load_pair(peaks, kSide, fragment), scale = load_pair(scales, kSide, fragment);
    const float2 cotangent = load_pair(cotangents, kSide, fragment);
#pragma unroll
    for (int entry = 0; entry < 4; ++entry) {
      const float2 logits =
          load_float2(tile.get_address(row + entry / 2 * 8, column + kFragmentColumns * fragment));
      const float weight =
          compute_weight(select_entry(logits, 1, entry), select_entry(exponent, 1 - kSide, entry),
                         select_entry(peak, kSide, entry));
      gradients[fragment][entry] += weight * select_entry(factor, 1 - kSide, entry) *
                                    select_entry(scale, kSide, entry) *
                                    (products[0][fragment][entry] - select_entry(cotangent, kSide, entry));
    }
  }
}

// Overwrites the logits with their gradient from the given steps, and multiplies it by both sides' points.
__device__ __forceinline__ void multiply_logit_gradients(const BackwardArguments& args, const Tile& tile,
                                                         int first_step, int last_step) {
  // No earlier phase has stored the cotangents of first_step, so each block merges those of its rows.
  float* first_cotangents = tile.vectors.scales;
  tile.for_each_point(0, [&](int index, int point) {
    first_cotangents[index] = merge_cotangent(args, tile.problem, first_step, point);
  });
  __syncthreads();
  tile.for_each_subtile(0, kFragmentRows, [&](int top, int left) {
    Strip gradients[1] = {};
#pragma unroll 1
    for (int step = first_step; step <= last_step; step += 2) {
      const float* row_cotangents = args.get_vector(tile.problem, step, kCotangents) + tile.rows.first;
      add_step_gradient<0>(args, tile, step, step == first_step ? first_cotangents : row_cotangents, top,
                           left, gradients[0]);
      if (step == last_step) break;
      const float* cotangents = args.get_vector(tile.problem, step + 1, kCotangents) + tile.columns.first;
      add_step_gradient<1>(args, tile, step + 1, cotangents, top, left, gradients[0]);
    }
    Tile::for_each_entry(gradients, top, left, [&](float gradient, int row, int column) {
      *tile.get_address(row, column) = gradient;
    });
  });
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const PackedMatrix& points = tile.tiling.axes[1 - side].points;
    const PartialProduct& result = args.point_products[args.layout.get_tiling_index(first_step)][side];
    tile.multiply(side, points, result, [](float gradient, int, int) { return gradient; });
  }
}

// Adds every partial product of one point of x or y. Repeated landmarks are added in ascending order.
__device__ __forceinline__ void add_point_partials(const BackwardArguments& args, int problem, int side,
                                                   int point, int first_channel, ProductSum& sum) {
  const Layout& layout = args.layout;
  if (layout.uses_all_rows()) {
    sum.add_partials(args.point_products[0][side], layout.tilings[0].axes[side], problem, point,
                     first_channel);
  }
  if (!layout.landmarks) return;
  const int last = side ? point : args.get_landmark_range(problem, point)[1];
  for (int index = side ? point : args.get_landmark_range(problem, point)[0]; index <= last; ++index) {
    if (side == 0 && layout.get_source_row(problem, index) != point) continue;
    sum.add_partials(args.point_products[1][side], layout.tilings[1].axes[side], problem, index,
                     first_channel);
  }
}

// Stores the points' gradients at a fixed mean cost, in the scaled frame, and returns this thread's term of
// the dilation. Pull and FindDilation in backward_steps.h derive both.
__device__ __forceinline__ double store_partial_gradients(const BackwardArguments& args, const Frame& frame,
                                                          int part, int side) {
  const Layout& layout = args.layout;
  const Axis& axis = layout.tilings[0].axes[side];
  double dilation = 0;
  for_each_point(layout, axis, side, part, [&](int point) {
    if (point >= axis.count) return;
    const int64_t offset = (int64_t(frame.problem) * axis.count + point) * layout.dimension;
    for_each_channel(
        layout.dimension,
        [&](ProductSum& sum, int first) { add_point_partials(args, frame.problem, side, point, first, sum); },
        [&](int channel, float product, float weight_sum) {
          const double coordinate = frame.normalize_coordinate(side, point, channel);
          const double gap = frame.get_gap(channel), shifted = product + (side ? gap * weight_sum : 0);
          const double gradient = shifted - coordinate * weight_sum;
          dilation += gradient * (side ? coordinate : coordinate + gap);
          if (!args.point_gradients[1 - side]) dilation += shifted * coordinate;
          if (args.point_gradients[side]) args.point_gradients[side][offset + channel] = float(gradient);
        });
  });
  return dilation;
}

// Adds the gradient through the mean cost, and converts to the inputs' frame.
__device__ __forceinline__ void finish_gradients(const BackwardArguments& args, const Frame& frame, int part,
                                                 int side, double dilation) {
  const Layout& layout = args.layout;
  const Axis& axis = layout.tilings[0].axes[side];
  const double factor = dilation / (layout.scaled_mean_cost * axis.count);
  for_each_point(layout, axis, side, part, [&](int point) {
    if (point >= axis.count) return;
    float* gradients =
        args.point_gradients[side] + (int64_t(frame.problem) * axis.count + point) * layout.dimension;
#pragma unroll 4
    for (int channel = get_point_lane(); channel < layout.dimension; channel += kChunkSize) {
      const double from_other_mean =
          (frame.get_embedding(side, point)[channel] - frame.storage.means[1 - side][channel]) * frame.scale;
      gradients[channel] =
          float(kLn2<double> * frame.scale * (gradients[channel] - factor * from_other_mean));
    }
  });
}

__device__ __forceinline__ void store_point_gradients(const BackwardArguments& args, FrameStorage& storage) {
  const Layout& layout = args.layout;
  Frame frame{layout, storage};
  for_each_part(layout, [&](int problem, int part) {
    frame.load(problem);
    double dilation = 0;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) dilation += store_partial_gradients(args, frame, part, side);
    dilation = frame.sum_over_block(dilation);
    if (threadIdx.x == 0) args.dilations[problem * layout.part_count + part] = dilation;
  });
  sync_grid();
  for_each_part(layout, [&](int problem, int part) {
    frame.load(problem);
    double dilation = 0;
    for (int index = threadIdx.x; index < layout.part_count; index += kThreadCount) {
      dilation += args.dilations[problem * layout.part_count + index];
    }
    dilation = frame.sum_over_block(dilation);
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      if (args.point_gradients[side]) finish_gradients(args, frame, part, side, dilation);
    }
  });
}

__global__ void __launch_bounds__(kThreadCount, 1)
    run_sinkhorn_backward(const __grid_constant__ BackwardArguments args) {
  MESHATTN_DYNAMIC_SHARED(float4, shared);
  FrameStorage& storage = *reinterpret_cast<FrameStorage*>(shared);
  const Layout& layout = args.layout;
  compute_moments(layout, storage);
  for_each_part(layout, [&](int problem, int part) { unpack_saved_tensors(args, problem, part); });
  sync_grid();
  pack_inputs(layout, storage, false);
  sync_grid();
  TileIterator tiles{layout, *reinterpret_cast<TileVectors*>(shared)};
  tiles.for_each_tile(layout.get_tiling_index(layout.output_step),
                      [&](const Tile& tile) { multiply_transposed_plans(args, tile); });
  sync_grid();
  for_each_part(layout, [&](int problem, int part) {
#pragma unroll 1
    for (int side = 0; side < 2; ++side) compute_seeds(args, problem, part, side);
  });
  if (!args.point_gradients[0] && !args.point_gradients[1]) return;
  sync_grid();
  for (int step = layout.step_count; step >= 1; --step) {
    const int tiling_index = layout.get_tiling_index(step);
    tiles.for_each_tile(tiling_index, [&](const Tile& tile) {
      if (step > 1) reverse_step(args, tile, step);
      // The earliest step of each tiling is the last to use its logits.
      if (step > 1 && tiling_index == 0) return;
      const int last_step = layout.step_count - (layout.landmarks && tiling_index == 0);
      multiply_logit_gradients(args, tile, step, last_step);
    });
    sync_grid();
  }
  store_point_gradients(args, storage);
}

void allocate_backward_workspace(BackwardArguments& args, Arena& arena) {
  Layout& layout = args.layout;
  const int64_t batch = layout.batch;
  const bool needs_seeds = args.point_gradients[0] || args.point_gradients[1];
  allocate_workspace(layout, arena);
  for (int side = 0; side < 2; ++side) {
    const Axis &all = layout.tilings[0].axes[side], &last = layout.tilings[1].axes[side];
    args.packed_gradients[side] =
        PackedMatrix::allocate(arena, batch, last.padded_count, layout.channel_counts[1 - side]);
    // The initial potentials need no seed.
    const bool needs_product =
        args.value_gradients[side] || (needs_seeds && (side == 0 || layout.output_step > 1));
    args.value_products[side] =
        PartialProduct::allocate(arena, batch, last, needs_product ? layout.channel_counts[side] : 0);
    const int width = args.point_gradients[side] ? layout.dimension : 0;
    if (layout.uses_all_rows())
      args.point_products[0][side] = PartialProduct::allocate(arena, batch, all, width);
    if (layout.landmarks) args.point_products[1][side] = PartialProduct::allocate(arena, batch, last, width);
    args.vector_size = larger(args.vector_size, larger(all.padded_count, last.padded_count));
  }
  args.step_vectors =
      arena.take<float>(batch * (layout.step_count + 1) * kStepVectorCount * args.vector_size);
  args.landmark_ranges = arena.take<int>(layout.landmarks ? 2 * batch * layout.tilings[0].axes[0].count : 0);
  args.dilations = arena.take<double>(batch * layout.part_count);
}

}  // namespace

void launch_pass(const SoftCorrespondenceBackward<float>& args, const Context& context) {
  BackwardArguments arguments = {create_layout(args.inputs, args.outputs.history, context),
                                 {args.outputs.x_matches, args.outputs.y_matches},
                                 {args.x_matches_gradient, args.y_matches_gradient},
                                 {args.x_gradient, args.y_gradient},
                                 {args.x_values_gradient, args.y_values_gradient}};
  in_scratch(context, [&](Arena& arena) { allocate_backward_workspace(arguments, arena); });
  launch(run_sinkhorn_backward, get_launch_shape(arguments.layout, context), context, arguments);
}

}  // namespace meshattn::cuda::fused_sinkhorn
