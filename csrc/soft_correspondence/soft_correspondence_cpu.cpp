#include "soft_correspondence/backward.h"
#include "soft_correspondence/device_simd.h"
#include "soft_correspondence/forward.h"

namespace meshattn::MESHATTN_TARGET {

template <template <class, class> class PassOf, class T, class Contract>
static void run_pass(const Contract& args, const Context& context) {
  using Device = SinkhornDevice<T>;
  using Pass = PassOf<T, Device>;
  const SinkhornInputs<T>& inputs = args.inputs;
  const int64_t rows = larger(inputs.x_count, inputs.landmark_count);
  const int64_t tile_bytes = ceil_divide(rows, kTileRows) * Device::strip_bytes(inputs.y_count);

  // A problem to each thread needs no barriers, but a workspace each, and a batch that divides evenly enough.
  const bool balanced = 8 * inputs.batch >= 7 * round_up(inputs.batch, context.threads);
  const bool by_problem = rows * inputs.y_count < kPairsWorthSharing ||
                          (balanced && context.threads * tile_bytes <= kTileBudgetBytes);
  const int workers = by_problem && inputs.batch > 1 ? context.threads : 1;
  const typename Device::Options options{context.prefers("stored", tile_bytes <= kTileBudgetBytes),
                                         by_problem ? 1 : context.threads};

  const int64_t bytes = sinkhorn::workspace_bytes<Pass>(args, options);
  char* workspace = context.scratch<char>(workers * bytes);
  parallel_for(inputs.batch, workers, [&](int64_t problem, int worker) {
    const FlushSubnormals flush;
    Arena arena{reinterpret_cast<uintptr_t>(workspace + worker * bytes)};
    Pass(args, options, arena).run(problem, 1);
  });
}

template <class T>
static void run(const SoftCorrespondence<T>& args, const Context& context) {
  run_pass<sinkhorn::ForwardPass, T>(args, context);
}

template <class T>
static void run(const SoftCorrespondenceBackward<T>& args, const Context& context) {
  run_pass<sinkhorn::BackwardPass, T>(args, context);
}

}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, SoftCorrespondence)
MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, SoftCorrespondenceBackward)
