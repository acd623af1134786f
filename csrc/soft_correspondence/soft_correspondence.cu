// The solver's device (device.h) on a GPU, for a group of problems at a time. This is the general path,
// for the inputs and GPUs that fused.h does not support.
//
// A block owns a tile's worth of rows or of columns. When those are too few to fill the GPU, several blocks
// share out the other side, and a second kernel merges their results in a fixed order.
#include "soft_correspondence/backward.h"
#include "soft_correspondence/forward.h"
#include "soft_correspondence/fused.h"
#include "soft_correspondence/sweeps.cuh"

namespace meshattn::cuda {
namespace {

using sinkhorn::Matrix;
using sinkhorn::Stage;
using sinkhorn::SumPair;
using tiles::Direction;
using tiles::kSide;
using tiles::Partials;

constexpr int kMapThreads = 256;
constexpr int kSumThreads = 512, kSumChannels = 8;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int64_t kWorkspaceBytesPerMultiprocessor = 2 << 20;
constexpr int64_t kLargestGroup = 65535;  // a grid's limit in y and z

template <class Step>
__global__ void __launch_bounds__(kMapThreads) map_elements(int64_t points, int64_t channels, Step step) {
  const int64_t element = global_thread_id();
  if (element < points * channels) step(blockIdx.y, element / channels, element % channels);
}

template <class Term>
__global__ void __launch_bounds__(kSumThreads)
    sum_points(int64_t points, int64_t channels, Term term, Matrix<SumPair> out) {
  MESHATTN_SHARED(SumPair, totals, kSumThreads);
  const int64_t channel = int64_t(blockIdx.x) * kSumChannels + threadIdx.x % kSumChannels;
  SumPair total = {};
  if (channel < channels) {
#pragma unroll 4
    for (int64_t point = threadIdx.x / kSumChannels; point < points; point += kSumThreads / kSumChannels) {
      total += term(blockIdx.y, point, channel);
    }
  }
  for (unsigned half = kSumThreads / 2; half >= kSumChannels; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) total += totals[threadIdx.x + half];
  }
  if (threadIdx.x < kSumChannels && channel < channels) out(blockIdx.y, 0, channel) = total;
}

template <class Ring, class T>
__device__ __forceinline__ double merge_shares(const Partials<T>& partials, int64_t problem, int64_t point,
                                               int64_t channel) {
  double total = Ring::identity;
  for (int share = 0; share < partials.shares; ++share) {
    total = Ring::merge(double(partials(problem, share, point, channel)), total);
  }
  return total;
}

template <class T, class Ring, class Step>
struct FinishHalfStep {
  Partials<T> partials;
  Step step;
  Matrix<T> results;

  __device__ void operator()(int64_t problem, int64_t point, int64_t) const {
    results(problem, point) = step(problem, point, merge_shares<Ring>(partials, problem, point, 0));
  }
};

template <class T>
struct FinishProduct {
  Partials<T> partials;
  Matrix<T> result;

  __device__ void operator()(int64_t problem, int64_t point, int64_t channel) const {
    T& entry = result(problem, point, channel);
    entry = T(entry + merge_shares<sinkhorn::SumProduct>(partials, problem, point, channel));
  }
};

// Brings the shares of an online softmax to one peak.
template <class T>
struct FinishAttention {
  Partials<T> partials;
  Matrix<T> result, row_offsets;

  __device__ void operator()(int64_t problem, int64_t row, int64_t channel) const {
    T peak = -kLargestFinite<T>;
    for (int share = 0; share < partials.shares; ++share)
      peak = larger(partials.peak(problem, share, row), peak);
    double total = 0;
    for (int share = 0; share < partials.shares; ++share) {
      total += double(power_of_two(partials.peak(problem, share, row) - peak)) *
               partials(problem, share, row, channel);
    }
    result(problem, row, channel) = T(total);
    if (channel == 0) row_offsets(problem, row) = -peak;
  }
};

template <class T>
class SinkhornDevice {
  // As many as fit in registers beside a tile.
  static constexpr int kMostSlices = sizeof(T) == sizeof(float) ? 4 : 1;
  static constexpr int kMostChannels = kMostSlices * tiles::kSliceChannels;

 public:
  static constexpr bool kCanKeep = false;

  struct Options {
    int64_t problems;
    bool stored;
    int multiprocessors;
    const Context* context;
  };

  SinkhornDevice(const sinkhorn::Capacity& capacity, Options options, Arena& arena)
      : options_(options), wanted_blocks_(kBlocksPerMultiprocessor * options.multiprocessors) {
    const int64_t longest = larger(capacity.rows, capacity.columns);
    const int64_t all_tiles =
        options.problems * ceil_divide(capacity.rows, kSide) * ceil_divide(capacity.columns, kSide);
    const int64_t most_blocks =
        smaller(wanted_blocks_ + options.problems * ceil_divide(longest, kSide), all_tiles);
    partials_ = arena.take<T>(most_blocks * kSide * kMostChannels);
    peaks_ = arena.take<T>(most_blocks * kSide);
    half_step_ = matrix(arena, longest, 1);
    if (options.stored && capacity.holds_tiles) store_ = arena.take<T>(all_tiles * kSide * kSide);
  }

  Matrix<T> matrix(Arena& arena, int64_t points, int64_t channels) const {
    return {arena.take<T>(options_.problems * points * channels), points * channels, channels};
  }

  void select(int64_t problems) { problems_ = problems; }

  template <class Step>
  void map(int64_t points, int64_t channels, const Step& step) const {
    if (points == 0 || channels == 0) return;
    const dim3 blocks(ceil_divide(points * channels, kMapThreads), problems_);
    launch(map_elements<Step>, {blocks, kMapThreads}, *options_.context, points, channels, step);
  }

  template <class Term>
  void sum(int64_t points, int64_t channels, const Term& term, Matrix<SumPair> out) const {
    if (channels == 0) return;
    const dim3 blocks(ceil_divide(channels, kSumChannels), problems_);
    launch(sum_points<Term>, {blocks, kSumThreads}, *options_.context, points, channels, term, out);
  }

  void load(const sinkhorn::GibbsKernel<T>& kernel, sinkhorn::Reuse reuse) {
    source_.store = reuse == sinkhorn::Reuse::never ? nullptr : store_;
    source_.kernel = kernel;
    source_.held = Stage::empty;
  }

  template <class Ring, class RowStep, class ColumnStep>
  void sweep(Matrix<T> input, const RowStep& row_step, const ColumnStep& column_step) {
    const int64_t rows = source_.kernel.rows, columns = source_.kernel.columns;
    source_.wanted = Ring::stage;
    const Partials<T> of_rows = traverse(tiles::reduce_rows<T, Ring>, 0, rows, columns, input, 1);
    map(rows, 1, FinishHalfStep<T, Ring, RowStep>{of_rows, row_step, half_step_});
    const Partials<T> of_columns = traverse(tiles::reduce_columns<T, Ring>, 0, columns, rows, half_step_, 1);
    map(columns, 1, FinishHalfStep<T, Ring, ColumnStep>{of_columns, column_step, half_step_});
  }

  void attend(const sinkhorn::Product<T>& to_rows) {
    source_.wanted = Stage::logits;
    multiply_one_way<Direction::to_rows_online>(to_rows);
  }

  void multiply(const sinkhorn::Product<T>& to_rows, const sinkhorn::Product<T>& to_columns,
                const sinkhorn::Weights<T>& weights, const sinkhorn::Product<T>& unweighted) {
    source_.wanted = Stage::kernel;
    multiply_one_way<Direction::to_columns>(unweighted);
    source_.weights = weights;
    if (weights.rank) source_.wanted = Stage::weighted;
    multiply_one_way<Direction::to_rows>(to_rows);
    multiply_one_way<Direction::to_columns>(to_columns);
  }

 private:
  template <Direction kDirection>
  void multiply_one_way(const sinkhorn::Product<T>& product) {
    const int64_t rows = source_.kernel.rows, columns = source_.kernel.columns;
    const int64_t own = kDirection == Direction::to_columns ? columns : rows, others = rows + columns - own;
    for (int64_t first = 0; first < product.channels; first += kMostChannels) {
      const int64_t channels = smaller<int64_t>(product.channels - first, kMostChannels);
      const auto kernel = channels > tiles::kSliceChannels ? tiles::multiply<T, kDirection, kMostSlices>
                                                           : tiles::multiply<T, kDirection, 1>;
      const Partials<T> partials = traverse(kernel, tiles::kMultiplySharedSize * sizeof(T), own, others,
                                            product.operand.from_channel(first), channels);
      const Matrix<T> result = product.result.from_channel(first);
      if constexpr (kDirection == Direction::to_rows_online) {
        map(own, channels, FinishAttention<T>{partials, result, source_.kernel.row_offsets});
      } else {
        map(own, channels, FinishProduct<T>{partials, result});
      }
    }
  }

  // Each tile is visited by exactly one block, which may therefore advance it in place.
  template <class Kernel>
  Partials<T> traverse(Kernel kernel, size_t shared_bytes, int64_t own, int64_t others, Matrix<T> operand,
                       int64_t channels) {
    const int64_t own_tiles = ceil_divide(own, kSide);
    const int shares =
        smaller(ceil_divide(wanted_blocks_, own_tiles * problems_), ceil_divide(others, kSide));
    const Partials<T> partials{partials_, own_tiles * kSide, channels, shares, peaks_};
    launch(kernel, {dim3(own_tiles, shares, problems_), tiles::kThreads, shared_bytes}, *options_.context,
           source_, operand, partials);
    if (source_.store) source_.held = source_.wanted;
    return partials;
  }

  const Options options_;
  const int64_t wanted_blocks_;
  int64_t problems_ = 0;
  T *partials_, *peaks_, *store_ = nullptr;
  Matrix<T> half_step_;
  tiles::Source<T> source_ = {};
};

template <template <class, class> class PassOf, class T, class Contract>
void run_pass(const Contract& args, const Context& context) {
  if constexpr (std::is_same_v<T, float>) {
    const bool is_general_forced = context.prefers("stored", false) || context.prefers("streamed", false);
    if (!is_general_forced && fused_sinkhorn::is_supported(args.inputs, context)) {
      return fused_sinkhorn::launch_pass(args, context);
    }
  }
  using Pass = PassOf<T, SinkhornDevice<T>>;
  const int64_t batch = args.inputs.batch;
  typename SinkhornDevice<T>::Options options{1, true, multiprocessor_count(context), &context};
  const int64_t budget = kWorkspaceBytesPerMultiprocessor * options.multiprocessors;
  const bool fits = sinkhorn::workspace_bytes<Pass>(args, options) <= budget;
  options.stored = context.prefers("stored", false) || (fits && !context.prefers("streamed", false));
  const int64_t largest_group = ceil_divide(budget, sinkhorn::workspace_bytes<Pass>(args, options));
  options.problems = ceil_divide(batch, ceil_divide(batch, smaller(largest_group, kLargestGroup)));

  char* workspace = context.scratch<char>(sinkhorn::workspace_bytes<Pass>(args, options));
  Arena arena{reinterpret_cast<uintptr_t>(workspace)};
  Pass pass(args, options, arena);
  for (int64_t first = 0; first < batch; first += options.problems) {
    pass.run(first, smaller(options.problems, batch - first));
  }
}

template <class T>
void run(const SoftCorrespondence<T>& args, const Context& context) {
  run_pass<sinkhorn::ForwardPass, T>(args, context);
}

template <class T>
void run(const SoftCorrespondenceBackward<T>& args, const Context& context) {
  run_pass<sinkhorn::BackwardPass, T>(args, context);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, SoftCorrespondence)
MESHATTN_EXPORT_FLOATS(cuda, SoftCorrespondenceBackward)
