#include "pipeline.h"

#include "file.h"
#include "jpeg_markers.h"
#include "render.h"
#ifdef SPDL_NODES_LIBJPEG
#include "jpeg.h"
#endif

namespace spdl_nodes::image {
namespace {

struct Job {
  const Pipeline& pipeline;
  uint64_t seed;
  Output& output;
  Scratch& scratch;

  ~Job() { scratch.recycle(); }

  void operator()(const std::string& path) { (*this)(read_jpeg_file(path.c_str(), scratch)); }

  void operator()(View pixels) {
    PixelSource source(pixels);
    write(make_plan(pixels.size(), 1), source);
  }

  void operator()(Bytes file) {
    if (!is_jpeg(file)) throw ForeignFormat();
    [[maybe_unused]] const JpegOutline outline = outline_jpeg(file, pipeline.allow_truncated);
#ifdef SPDL_NODES_LIBJPEG
    JpegSource source({file.data, outline.end});
    const Plan plan = make_plan(source.size(), pipeline.exif ? outline.orientation : 1);
    if (const int factor = jpeg_reduction(plan.shrinkage()); factor > 1 && pipeline.reduced_scale) {
      try {
        source.set_reduction(factor);
        return write(plan.with_reduced_source(factor), source);
      } catch (const TooMuchDetail&) {
        source.set_reduction(1);
      }
    }
    write(plan, source);
#else
    throw ForeignFormat();
#endif
  }

  Plan make_plan(Size size, int orientation) const {
    Plan plan(size, pipeline.max_pixels);
    plan.orient(orientation);
    extend_plan(plan, pipeline.operations, seed);
    return plan;
  }

  void write(const Plan& plan, Source& source) {
    const Size size = plan.size();
    if (!output.data) {
      output.owned = allocate(pipeline.pixel_bytes() * size.width * size.height);
      output.data = output.owned.get();
      output.size = size;
    } else if (output.size != size) {
      throw FormatError("the result is " + describe(size.width, size.height) +
                        " but the batch holds " + describe(output.size.width, output.size.height) +
                        "; resize or crop to a fixed size");
    }
    render_items(plan, source, pipeline.channels, {pipeline.table, sizeof(float)},
                 Layout::kInterleaved, output.data, scratch);
  }
};

}  // namespace

void process(const Pipeline& pipeline, const Input& input, uint64_t seed, Output& output) {
  std::visit(Job{pipeline, seed, output, thread_scratch()}, input);
}

#ifndef SPDL_NODES_LIBJPEG
const char* libjpeg_version() { return nullptr; }
#endif

}  // namespace spdl_nodes::image
