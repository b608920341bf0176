#include "picture.h"

#include <algorithm>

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

template <typename Sample>
void convert_samples(const Picture& picture, Rect rect, View out, Scratch& scratch) {
  const YuvToRgb k = yuv_to_rgb(picture.matrix, picture.full_range, picture.bits);
  const Size cell = picture.chroma_cell;
  const int first = rect.x / cell.width;
  const int count = ceil_div(rect.x + rect.width, cell.width) - first;
  Sample* doubled = scratch.take<Sample>(4 * size_t(count));
  vectorised([=, &picture] {
    const Sample* chroma[2] = {};
    for (int y = rect.y; y < rect.y + rect.height; ++y) {
      for (int c = 0; c < 2 && (y == rect.y || y % cell.height == 0); ++c) {
        chroma[c] = samples<Sample>(picture.planes[1 + c], y / cell.height) + first;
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
    PixelSource source(picture.planes[index]);
    resized.planes[index] = scratch.take_image(luma.size(), 1);
    render_items(index ? chroma : luma, source, 1, {nullptr, 1}, Layout::kInterleaved,
                 resized.planes[index].data, scratch);
  }
  resized.chroma_cell = {1, 1};
  render_converted(rest, resized, channels, table, out, scratch);
}

}  // namespace spdl_nodes::image
