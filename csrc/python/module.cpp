#include "ball_query/ball_query.h"
#include "connected_components/connected_components.h"
#include "edge_attention/edge_attention.h"
#include "facing_normals/facing_normals.h"
#include "farthest_point_sample/farthest_point_sample.h"
#include "group_clusters/group_clusters.h"
#include "grouped_mlp/grouped_mlp.h"
#include "knn/knn.h"
#include "pose_skeleton/pose_skeleton.h"
#include "python/binding.h"
#include "rasterize_depth/rasterize_depth.h"
#include "sample_points/sample_points.h"
#include "shot/shot.h"
#include "soft_correspondence/soft_correspondence.h"
#include "solve_positive_definite/solve_positive_definite.h"
#include "symmetric_eigen/symmetric_eigen.h"
#include "two_way_nearest/two_way_nearest.h"
#include "voxel_filter/voxel_filter.h"

namespace meshattn::python {
namespace {

// The targets that were compiled and that this processor can run, each with its number, slowest first.
py::dict usable_targets() {
  py::dict targets;
#ifdef MESHATTN_HAS_BASELINE
  targets["baseline"] = int(Target::baseline);
#endif
#ifdef MESHATTN_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    targets["avx2"] = int(Target::avx2);
  }
#endif
#if defined(MESHATTN_EMULATOR)
  targets["avx512"] = int(Target::avx512);  // 16 lanes of portable code
#elif defined(MESHATTN_HAS_AVX512)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    targets["avx512"] = int(Target::avx512);
  }
#endif
#ifdef MESHATTN_HAS_CUDA
  targets["cuda"] = int(Target::cuda);
#endif
  return targets;
}

void define_module(py::module_& module) {
  module.attr("targets") = usable_targets();
  module.attr("contracts_hash") = MESHATTN_CONTRACTS_HASH;
  module.attr("compiler") = MESHATTN_COMPILER;
  module.attr("cuda_compiler") = MESHATTN_CUDA_COMPILER;
  module.attr("cuda_architectures") = MESHATTN_CUDA_ARCHITECTURES;
  module.attr("has_openmp") = bool(MESHATTN_HAS_OPENMP);
  module.attr("kernels") = py::dict();
  module.attr("variants") = py::dict();

  bind_floats<BallQuery>(module);
  bind<ConnectedComponents>(module, sizeof(int64_t));
  bind_floats<EdgeAttention>(module);
  bind_floats<EdgeAttentionBackward>(module);
  bind<FacingNormals>(module, sizeof(float));
  bind_floats<FarthestPointSample>(module);
  bind<GroupClusters>(module, sizeof(float));
  bind_floats<GroupSummary>(module);
  bind<WithBFloat16Rows<GroupSummary>>(module, sizeof(BFloat16Bits));
  bind<GroupSummaryBackward>(module, sizeof(BFloat16Bits));
  bind_floats<Knn>(module);
  bind_floats<KnnBackward>(module);
  bind_floats<NormRelu>(module);
  bind<WithBFloat16Rows<NormRelu>>(module, sizeof(BFloat16Bits));
  bind_floats<NormReluBackward>(module);
  bind<WithBFloat16Rows<NormReluBackward>>(module, sizeof(BFloat16Bits));
  bind_floats<NormReluSums>(module);
  bind<WithBFloat16Rows<NormReluSums>>(module, sizeof(BFloat16Bits));
  bind_floats<PooledLinearBackward>(module);
  bind<PoseSkeleton>(module, sizeof(float));
  bind<RasterizeDepth>(module, sizeof(float));
  bind<SamplePoints>(module, sizeof(float));
  bind_floats<Shot>(module);
  bind_floats<SoftCorrespondence>(module);
  bind_floats<SoftCorrespondenceBackward>(module);
  bind<SolvePositiveDefinite>(module, sizeof(double));
  bind<SymmetricEigen>(module, sizeof(float));
  bind_floats<TwoWayNearest>(module);
  bind<VoxelFilter>(module, sizeof(float));
}

}  // namespace
}  // namespace meshattn::python

PYBIND11_MODULE(MESHATTN_MODULE, module) { meshattn::python::define_module(module); }
