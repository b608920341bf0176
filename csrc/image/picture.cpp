#include "picture.h"

#include <algorithm>
#include <tuple>

#include "simd.h"

namespace spdl_nodes::image {
namespace {

uint8_t to_byte(float level) { return std::min(std::max(static_cast<int>(level), 0), 255); }

template <typename Sample>
const Sample* samples(View plane, int y) {
  return reinterpret_cast<const Sample*>(plane.row(y));
}

template <typename Sample>
void convert_row(const Sample* luma, const Sample* blue, const Sample* red, YuvToRgb k, int width,
                 uint8_t* out) {
  SPDL_NODES_INDEPENDENT
  for (int x = 0; x < width; ++x) {
    const float y = k.luma * (luma[x] - k.black) + 0.5f;
    const float u = blue[x] - k.neutral, v = red[x] - k.neutral;
    out[3 * x] = to_byte(y + k.red_v * v);
    out[3 * x + 1] = to_byte(y + k.green_u * u + k.green_v * v);
    out[3 * x + 2] = to_byte(y + k.blue_u * u);
  }
}

template <typename Sample>
void double_row(const Sample* in, int count, Sample* out) {
  SPDL_NODES_INDEPENDENT
  for (int x = 0; x < count; ++x) out[2 * x] = out[2 * x + 1] = in[x];
}

// The chroma of luma row `y`.
template <typename Sample>
void blend_rows(View plane, int y, int first, int count, int bits, Sample* out) {
  const auto row = [&](int steps) {
    return samples<Sample>(plane, chroma_row(y, steps, plane.height)) + first;
  };
  const Sample *behind = row(-1), *own = row(0), *next = row(1), *beyond = row(2);
  SPDL_NODES_INDEPENDENT
  for (int x = 0; x < count; ++x) {
    out[x] = Sample(blend_chroma(behind[x], own[x], next[x], beyond[x], bits));
  }
}

template <typename Sample>
void convert_samples(const Picture& picture, Rect rect, View out, Scratch& scratch) {
  const YuvToRgb k = yuv_to_rgb(picture.matrix, picture.full_range, picture.bits);
  const Size cell = picture.chroma_cell;
  const int first = rect.x / cell.width;
  const int count = ceil_div(rect.x + rect.width, cell.width) - first;
  Sample* doubled = scratch.take<Sample>(4 * size_t(count));
  Sample* blended = scratch.take<Sample>(2 * size_t(count));
  const bool blends = picture.bits > 8 && cell.height == 2;
  vectorised([=, &picture] {
    const Sample* chroma[2] = {};
    for (int y = rect.y; y < rect.y + rect.height; ++y) {
      for (int c = 0; c < 2 && (blends || y == rect.y || y % cell.height == 0); ++c) {
        const View plane = picture.planes[1 + c];
        chroma[c] = samples<Sample>(plane, y / cell.height) + first;
        if (blends) {
          blend_rows(plane, y, first, count, picture.bits, blended + count * c);
          chroma[c] = blended + count * c;
        }
        if (cell.width == 1) continue;
        double_row(chroma[c], count, doubled + 2 * count * c);
        chroma[c] = doubled + 2 * count * c + rect.x % 2;
      }
      convert_row(samples<Sample>(picture.planes[0], y) + rect.x, chroma[0], chroma[1], k,
                  rect.width, out.row(y - rect.y));
    }
  });
}

class PictureSource final : public Source {
 public:
  explicit PictureSource(const Picture& picture) : picture_(picture) {}

  void write(Rect rect, View out, Scratch& scratch) const {
    if (picture_.bits > 8) return convert_samples<uint16_t>(picture_, rect, out, scratch);
    convert_samples<uint8_t>(picture_, rect, out, scratch);
  }

  View read(Rect rect, Scratch& scratch) override {
    const View out = scratch.take_image(rect.size(), 3);
    write(rect, out, scratch);
    return out;
  }

 private:
  const Picture& picture_;
};

// The frames of a clip share their taps, which cost a third of a small frame's time to make.
struct KeptTaps {
  std::optional<std::tuple<Axis, Filter, int, int>> arguments;
  Taps taps;
  Scratch memory;
};

class PlaneSource final : public Source {
 public:
  // It has one resize, and so needs a place for each of two axes.
  PlaneSource(View plane, KeptTaps (&kept)[2]) : plane_(plane), kept_(kept) {}

  View read(Rect rect, Scratch&) override { return plane_.crop(rect); }

  Taps taps(const Axis& axis, Filter filter, int first, int count, Scratch& scratch) override {
    KeptTaps& kept = *kept_++;
    if (const std::tuple arguments(axis, filter, first, count); kept.arguments != arguments) {
      kept.arguments.reset();
      kept.memory.recycle();
      kept.taps = make_taps(axis, filter, first, count, kept.memory);
      kept.arguments = arguments;
    }
    Taps copy = kept.taps;
    copy.windows = scratch.take<Window>(count);
    std::copy_n(kept.taps.windows, count, copy.windows);
    return copy;
  }

 private:
  View plane_;
  KeptTaps* kept_;
};

void render_converted(const Plan& plan, const Picture& picture, int channels, Table table,
                      void* out, Scratch& scratch) {
  PictureSource source(picture);
  if (!plan.steps().empty() || table.items || channels != 3) {
    return render_items(plan, source, channels, table, Layout::kInterleaved, out, scratch);
  }
  const auto [width, height] = plan.size();
  const View pixels = {static_cast<uint8_t*>(out), width, height, 3, width * 3};
  source.write({0, 0, width, height}, pixels, scratch);
}

}  // namespace

void render_picture(const Plan& plan, const Picture& picture, int channels, Table table, void* out,
                    Scratch& scratch) {
  // The resize takes bytes, and rounding deeper samples to them first would cost two levels.
  const auto parts = picture.bits == 8 ? plan.split_after_resize() : std::nullopt;
  if (!parts) return render_converted(plan, picture, channels, table, out, scratch);

  const auto& [luma, rest] = *parts;
  const Plan chroma = luma.with_reduced_source(picture.chroma_cell);
  Picture resized = picture;
  for (int index = 0; index < 3; ++index) {
    thread_local KeptTaps kept[2][2];
    PlaneSource source(picture.planes[index], kept[index > 0]);
    resized.planes[index] = scratch.take_image(luma.size(), 1);
    render_items(index ? chroma : luma, source, 1, {nullptr, 1}, Layout::kInterleaved,
                 resized.planes[index].data, scratch);
  }
  resized.chroma_cell = {1, 1};
  render_converted(rest, resized, channels, table, out, scratch);
}

}  // namespace spdl_nodes::image
