// A thread per triangle, which suits meshes whose triangles cover a few pixels each.
#include "core/warp.cuh"
#include "rasterize_depth/triangle.h"

namespace meshattn::cuda {
namespace {

// Depth above face index: positive floats order like their bits, so one atomic minimum settles both.
using Fragment = unsigned long long;
constexpr Fragment kEmpty = ~Fragment(0);

__global__ void project_vertices(RasterizeDepth args, ScreenVertex* screens) {
  const int64_t vertex = global_thread_id();
  if (vertex >= args.batch * args.vertex_count) return;
  screens[vertex] = project(args.vertices + 3 * vertex, args.intrinsics + 4 * (vertex / args.vertex_count));
}

__global__ void draw_faces(RasterizeDepth args, const ScreenVertex* screens, Fragment* fragments) {
  const int64_t image = global_thread_id() / args.face_count, face = global_thread_id() % args.face_count;
  if (image >= args.batch) return;
  Fragment* nearest = fragments + image * args.height * args.width;
  scan_face(args, screens + image * args.vertex_count, face, [&](int64_t pixel, float depth) {
    atomicMin(nearest + pixel, Fragment(bit_cast<uint32_t>(depth)) << 32 | Fragment(face));
  });
}

__global__ void unpack_fragments(RasterizeDepth args, const Fragment* fragments) {
  const int64_t pixel = global_thread_id();
  if (pixel >= args.batch * args.height * args.width) return;
  const Fragment fragment = fragments[pixel];
  args.depth[pixel] = fragment == kEmpty ? 0.0f : bit_cast<float>(uint32_t(fragment >> 32));
  args.face_ids[pixel] = int32_t(fragment);
}

void run(const RasterizeDepth& args, const Context& context) {
  const int64_t pixels = args.batch * args.height * args.width;
  Fragment* fragments = context.scratch<Fragment>(pixels);
  fill_bytes(fragments, 0xff, pixels * sizeof(Fragment), context);
  if (args.vertex_count > 0 && args.face_count > 0) {
    ScreenVertex* screens = context.scratch<ScreenVertex>(args.batch * args.vertex_count);
    launch(project_vertices, thread_per_item(args.batch * args.vertex_count), context, args, screens);
    launch(draw_faces, thread_per_item(args.batch * args.face_count), context, args, screens, fragments);
  }
  launch(unpack_fragments, thread_per_item(pixels), context, args, fragments);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT(cuda, RasterizeDepth)
