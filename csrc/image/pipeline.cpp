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
    write(pipeline.plan(pixels.size(), 1, seed), source);
  }

  void operator()(const Picture& picture) {
    Plan plan(picture.size(), pipeline.max_pixels);
    plan.orient(picture.orientation);
    plan.resize(picture.shown.width, picture.shown.height, {});
    extend_plan(plan, pipeline.operations, seed);
    output.reserve(plan.size(), pipeline.pixel_bytes());
    render_picture(plan, picture, pipeline.result_channels, pipeline.table, output.data, scratch);
  }

  void operator()(Bytes file) {
    if (!is_jpeg(file)) throw ForeignFormat();
    [[maybe_unused]] const JpegOutline outline = outline_jpeg(file, pipeline.allow_truncated);
#ifdef SPDL_NODES_LIBJPEG
    JpegSource source({file.data, outline.end});
    const Plan plan = pipeline.plan(source.size(), outline.orientation, seed);
    if (const int factor = jpeg_reduction(plan.shrinkage()); factor > 1 && pipeline.reduced_scale) {
      try {
        source.set_reduction(factor);
        return write(plan.with_reduced_source({factor, factor}), source);
      } catch (const TooMuchDetail&) {
        source.set_reduction(1);
      }
    }
    write(plan, source);
#else
    throw ForeignFormat();
#endif
  }

  void write(const Plan& plan, Source& source) {
    output.reserve(plan.size(), pipeline.pixel_bytes());
    render_items(plan, source, pipeline.result_channels, pipeline.table, Layout::kInterleaved,
                 output.data, scratch);
  }
};

struct Measurement {
  const Pipeline& pipeline;
  Scratch& scratch;

  ~Measurement() { scratch.recycle(); }

  Size operator()(const std::string& path) {
    return (*this)(read_jpeg_file(path.c_str(), scratch));
  }

  Size operator()(View pixels) { return pixels.size(); }

  Size operator()(const Picture& picture) { return picture.shown; }

  Size operator()([[maybe_unused]] Bytes file) {
#ifdef SPDL_NODES_LIBJPEG
    if (is_jpeg(file)) {
      const JpegOutline outline = outline_jpeg(file, pipeline.allow_truncated);
      Plan plan(JpegSource({file.data, outline.end}).size(), pipeline.max_pixels);
      if (pipeline.exif) plan.orient(outline.orientation);
      return plan.size();
    }
#endif
    throw ForeignFormat();
  }
};

}  // namespace

void Output::reserve(Size wanted, size_t pixel_bytes) {
  if (!data) {
    owned = allocate(pixel_bytes * wanted.width * wanted.height);
    data = owned.get();
    size = wanted;
  } else if (size != wanted) {
    throw FormatError("the result is " + describe(wanted.width, wanted.height) +
                      " but the batch holds " + describe(size.width, size.height) +
                      "; resize or crop to a fixed size");
  }
}

Plan Pipeline::plan(Size size, int orientation, uint64_t seed) const {
  Plan plan(size, max_pixels);
  if (exif) plan.orient(orientation);
  extend_plan(plan, operations, seed);
  return plan;
}

Size measure(const Pipeline& pipeline, const Input& input) {
  return std::visit(Measurement{pipeline, thread_scratch()}, input);
}

void process(const Pipeline& pipeline, const Input& input, uint64_t seed, Output& output) {
  std::visit(Job{pipeline, seed, output, thread_scratch()}, input);
}

#ifndef SPDL_NODES_LIBJPEG
const char* libjpeg_version() { return nullptr; }
#endif

}  // namespace spdl_nodes::image
