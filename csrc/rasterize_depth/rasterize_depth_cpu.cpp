#include "core/threads.h"
#include "rasterize_depth/triangle.h"

namespace meshattn::MESHATTN_TARGET {

static void run(const RasterizeDepth& args, const Context& context) {
  const int64_t pixels = args.height * args.width;
  ScreenVertex* screens = context.scratch<ScreenVertex>(context.threads * args.vertex_count);
  parallel_for(args.batch, context.threads, [&](int64_t image, int worker) {
    ScreenVertex* screen = screens + worker * args.vertex_count;
    for (int64_t vertex = 0; vertex < args.vertex_count; ++vertex) {
      screen[vertex] =
          project(args.vertices + 3 * (image * args.vertex_count + vertex), args.intrinsics + 4 * image);
    }
    float* depths = args.depth + image * pixels;
    int32_t* face_ids = args.face_ids + image * pixels;
    memset(depths, 0, pixels * sizeof(float));
    memset(face_ids, 0xff, pixels * sizeof(int32_t));
    for (int64_t face = 0; face < args.face_count; ++face) {
      scan_face(args, screen, face, [&](int64_t pixel, float depth) {
        if (face_ids[pixel] >= 0 && depths[pixel] <= depth) return;
        depths[pixel] = depth;
        face_ids[pixel] = int32_t(face);
      });
    }
  });
}

}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT(MESHATTN_TARGET, RasterizeDepth)
