#include "render.h"

#include <algorithm>
#include <cstring>

#include "resize.h"

namespace spdl_nodes::image {
namespace {

// What one step asks of the steps before it.
struct Request {
  Rect rect;
  bool mirrored = false;  // Give the rect's columns from right to left.
  View target = {};       // Where the answer is wanted, if anywhere. It may come elsewhere.
};

// Copies the pixel at locate(x, y) to each pixel of `out`.
template <typename Locate>
void gather(View out, Locate locate) {
  const auto copy = [&]<int kChannels>() {
    for (int y = 0; y < out.height; ++y) {
      uint8_t* row = out.row(y);
      for (int x = 0; x < out.width; ++x) std::memcpy(row + x * kChannels, locate(x, y), kChannels);
    }
  };
  if (out.channels == 1) return copy.template operator()<1>();
  if (out.channels == 3) return copy.template operator()<3>();
  copy.template operator()<4>();
}

constexpr int kFill = -1;

// The pixel of a line of `size` that the padding shows at `position`, or kFill.
int padded_index(int position, int size, PaddingMode mode) {
  if (position >= 0 && position < size) return position;
  if (mode == PaddingMode::kConstant) return kFill;
  if (mode == PaddingMode::kEdge || size == 1) return std::clamp(position, 0, size - 1);
  const int repeats_edge = mode == PaddingMode::kSymmetric;
  const int period = 2 * (size - 1 + repeats_edge);
  const int phase = (position % period + period) % period;
  return phase < size ? phase : period - repeats_edge - phase;
}

// The input pixel behind each of a padded line's pixels, and the range that they span.
struct PaddedLine {
  int* indices;
  int first = kMaxSide;
  int count = 1;

  PaddedLine(int start, int length, int size, PaddingMode mode, Scratch& scratch)
      : indices(scratch.take<int>(length)) {
    int last = 0;
    for (int i = 0; i < length; ++i) {
      indices[i] = padded_index(start + i, size, mode);
      if (indices[i] == kFill) continue;
      first = std::min(first, indices[i]);
      last = std::max(last, indices[i]);
    }
    // A line of nothing but fill still reads a pixel, so that a bad file does not pass.
    first = std::min(first, last);
    count = last - first + 1;
  }
};

class Renderer {
 public:
  Renderer(const Plan& plan, Source& source, int channels, Scratch& scratch)
      : steps_(plan.steps()), source_(source), channels_(channels), scratch_(scratch) {}

  // Answers the request from the result of the first `count` steps.
  View render(size_t count, const Request& request) {
    if (count == 0) return read(request);
    return std::visit([&](const auto& action) { return run(action, count - 1, request); },
                      steps_[count - 1].action);
  }

 private:
  View temporary(Size size) { return scratch_.take_image(size, channels_); }

  View output(const Request& request) {
    return request.target.data ? request.target : temporary(request.rect.size());
  }

  View read(const Request& request) {
    View in = source_.read(request.rect, scratch_);
    if (in.channels != channels_) {
      const View converted = request.mirrored ? temporary(in.size()) : output(request);
      convert(in, converted);
      in = converted;
    }
    if (!request.mirrored) return in;
    const View out = output(request);
    gather(out, [in](int x, int y) { return in.row(y) + (in.width - 1 - x) * in.channels; });
    return out;
  }

  View run(const step::Crop& crop, size_t index, Request request) {
    request.rect.x += crop.x;
    request.rect.y += crop.y;
    return render(index, request);
  }

  View run(step::FlipHorizontal, size_t index, Request request) {
    request.rect.x = steps_[index].in.width - request.rect.x - request.rect.width;
    request.mirrored = !request.mirrored;
    return render(index, request);
  }

  View run(step::FlipVertical, size_t index, Request request) {
    request.rect.y = steps_[index].in.height - request.rect.y - request.rect.height;
    if (request.target.data) request.target = request.target.upside_down();
    return render(index, request).upside_down();
  }

  View run(step::Transpose, size_t index, const Request& request) {
    const Rect rect = request.rect;
    View in = render(index, {{rect.y, rect.x, rect.height, rect.width}});
    if (request.mirrored) in = in.upside_down();
    const View out = output(request);
    gather(out, [in](int x, int y) { return in.row(x) + y * in.channels; });
    return out;
  }

  View run(const step::PaddedCrop& crop, size_t index, const Request& request) {
    const Rect rect = request.rect;
    const Size size = steps_[index].in;
    const PaddedLine columns(crop.x + rect.x, rect.width, size.width, crop.border.mode, scratch_);
    const PaddedLine rows(crop.y + rect.y, rect.height, size.height, crop.border.mode, scratch_);
    if (request.mirrored) std::reverse(columns.indices, columns.indices + rect.width);
    const View in = render(index, {{columns.first, rows.first, columns.count, rows.count}});
    const View out = output(request);
    gather(out, [=, fill = crop.border.fill.data()](int x, int y) -> const uint8_t* {
      const int column = columns.indices[x], row = rows.indices[y];
      if (column == kFill || row == kFill) return fill;
      return in.row(row - rows.first) + (column - columns.first) * in.channels;
    });
    return out;
  }

  View run(const step::Resize& resize, size_t index, const Request& request) {
    const Rect rect = request.rect;
    const bool wide = !resize.horizontal.is_identity(), tall = !resize.vertical.is_identity();
    Request input = {rect, request.mirrored};
    Taps across = {}, down = {};
    if (wide) {
      across = make_taps(resize.horizontal, resize.filter, rect.x, rect.width, scratch_);
      if (request.mirrored) std::reverse(across.windows, across.windows + across.count);
      input = {{across.input_first, rect.y, across.input_count, rect.height}};
    }
    if (tall) {
      down = make_taps(resize.vertical, resize.filter, rect.y, rect.height, scratch_);
      input.rect.y = down.input_first;
      input.rect.height = down.input_count;
    }
    View in = render(index, input);

    // Hidden colours must not bleed into visible ones.
    const bool blends_alpha =
        channels_ == 4 && resize.filter.interpolation != Interpolation::kNearest;
    if (blends_alpha) {
      const View premultiplied = temporary(in.size());
      premultiply_alpha(in, premultiplied);
      in = premultiplied;
    }
    const View out = output(request);
    if (!wide) {
      resize_height(in, down, out);
    } else if (!tall) {
      resize_width(in, across, out, scratch_);
    } else if (resize.vertical_first) {
      const View half = temporary({in.width, out.height});
      resize_height(in, down, half);
      resize_width(half, across, out, scratch_);
    } else {
      const View half = temporary({out.width, in.height});
      resize_width(in, across, half, scratch_);
      resize_height(half, down, out);
    }
    if (blends_alpha) unpremultiply_alpha(out);
    return out;
  }

  const std::vector<Step>& steps_;
  Source& source_;
  const int channels_;
  Scratch& scratch_;
};

void render(const Plan& plan, Source& source, View out, Scratch& scratch) {
  Renderer renderer(plan, source, out.channels, scratch);
  const View result =
      renderer.render(plan.steps().size(), {{0, 0, out.width, out.height}, false, out});
  if (result.data != out.data) convert(result, out);
}

}  // namespace

void render_items(const Plan& plan, Source& source, int channels, Table table, Layout layout,
                  void* out, Scratch& scratch) {
  const auto [width, height] = plan.size();
  if (!table.items) {
    const View bytes = {static_cast<uint8_t*>(out), width, height, channels, width * channels};
    return render(plan, source, bytes, scratch);
  }
  const View bytes = scratch.take_image(plan.size(), channels);
  render(plan, source, bytes, scratch);
  look_up(bytes, table, layout, out);
}

}  // namespace spdl_nodes::image
