#include "render.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "blur.h"
#include "gather.h"
#include "resize.h"

namespace spdl_nodes::image {
namespace {

// What one step asks of the steps before it.
struct Request {
  Rect rect;
  bool mirrored = false;  // Give the rect's columns from right to left.
  View target = {};       // Where the answer is wanted, if anywhere. It may come elsewhere.
};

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
      if (indices[i] == kOutside) continue;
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
    return oriented(in, request);
  }

  // `in` is the request's rect, from left to right.
  View oriented(View in, const Request& request) {
    if (!request.mirrored) return in;
    const View out = output(request);
    gather(out, [in](int y) {
      const uint8_t* last = in.row(y) + in.row_bytes() - in.channels;
      return [last, step = in.channels](ptrdiff_t x) { return last - x * step; };
    });
    return out;
  }

  // How a step that needs all of its input may be run.
  struct Freedom {
    bool mirrored;  // On a mirror image.
    bool in_place;
  };

  View run_on_whole(size_t index, const Request& request, Freedom freedom, auto compute) {
    const Step& step = steps_[index];
    const bool direct = request.rect.size() == step.out && (freedom.mirrored || !request.mirrored);
    const View out = direct ? output(request) : temporary(step.out);
    const Request input = {{0, 0, step.in.width, step.in.height},
                           direct && request.mirrored,
                           freedom.in_place ? out : View()};
    compute(render(index, input), out);
    return direct ? out : oriented(out.crop(request.rect), request);
  }

  View run(const step::Warp& step, size_t index, const Request& request) {
    return run_on_whole(index, request, {.mirrored = false, .in_place = false},
                        [&](View in, View out) {
                          warp(in, out, step.matrix, step.sampling, scratch_);
                        });
  }

  View run(const step::Adjust& step, size_t index, Request request) {
    const auto compute = [&](View in, View out) {
      adjust(step.kind, step.amount, in, out, scratch_);
    };
    if (!is_pointwise(step.kind)) {
      const Freedom freedom = {.mirrored = true, .in_place = works_in_place(step.kind)};
      return run_on_whole(index, request, freedom, compute);
    }
    request.target = output(request);
    compute(render(index, request), request.target);
    return request.target;
  }

  View run(const step::Blur& step, size_t index, const Request& request) {
    return run_on_whole(index, request, {.mirrored = true, .in_place = true},
                        [&](View in, View out) {
                          gaussian_blur(in, out, step.kernel, step.sigma, scratch_);
                        });
  }

  View run(const step::Erase& step, size_t index, const Request& request) {
    return run_on_whole(index, request, {.mirrored = false, .in_place = true},
                        [&](View in, View out) {
                          convert(in, out);
                          fill_pixels(out.crop(step.rect), step.fill.data());
                        });
  }

  View run(step::ConvertChannels step, size_t index, const Request& request) {
    const int wanted = std::exchange(channels_, step.from);
    const View in = render(index, {request.rect, request.mirrored});
    channels_ = wanted;
    const View out = output(request);
    convert(in, out);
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
    gather(out, [in](int y) {
      return [in, y](ptrdiff_t x) { return in.row(int(x)) + y * in.channels; };
    });
    return out;
  }

  View run(const step::PaddedCrop& crop, size_t index, const Request& request) {
    const Rect rect = request.rect;
    const Size size = steps_[index].in;
    const PaddedLine columns(crop.x + rect.x, rect.width, size.width, crop.border.mode, scratch_);
    const PaddedLine rows(crop.y + rect.y, rect.height, size.height, crop.border.mode, scratch_);
    const View in =
        render(index, {{columns.first, rows.first, columns.count, rows.count}, request.mirrored});
    // From here on, the indices count bytes in a row of `in`.
    if (request.mirrored) std::reverse(columns.indices, columns.indices + rect.width);
    for (int& column : std::span(columns.indices, rect.width)) {
      if (column == kOutside) continue;
      column -= columns.first;
      column = (request.mirrored ? columns.count - 1 - column : column) * channels_;
    }
    // The columns that show the image itself are copied in one piece.
    const int left = std::clamp(-crop.x - rect.x, 0, rect.width);
    const int right = std::clamp(size.width - crop.x - rect.x, left, rect.width);
    const int begin = request.mirrored ? rect.width - right : left, end = begin + right - left;

    const View out = output(request);
    const uint8_t* fill = crop.border.fill.data();
    for (int y = 0; y < rect.height; ++y) {
      if (rows.indices[y] == kOutside) {
        fill_pixels(out.crop({0, y, rect.width, 1}), fill);
        continue;
      }
      const uint8_t* row = in.row(rows.indices[y] - rows.first);
      const auto pad = [&](int first, int count) {
        gather(out.crop({first, y, count, 1}), [&](int) {
          return [=, at = columns.indices + first](ptrdiff_t x) {
            return at[x] == kOutside ? fill : row + at[x];
          };
        });
      };
      pad(0, begin);
      if (begin < end) {
        std::memcpy(out.row(y) + begin * channels_, row + columns.indices[begin],
                    (end - begin) * channels_);
      }
      pad(end, rect.width - end);
    }
    return out;
  }

  View run(const step::Resize& resize, size_t index, const Request& request) {
    const Rect rect = request.rect;
    const bool wide = !resize.horizontal.is_identity(), tall = !resize.vertical.is_identity();
    Request input = {rect, request.mirrored};
    Taps across = {}, down = {};
    if (wide) {
      across = source_.taps(resize.horizontal, resize.filter, rect.x, rect.width, scratch_);
      if (request.mirrored) std::reverse(across.windows, across.windows + across.count);
      input = {{across.input_first, rect.y, across.input_count, rect.height}};
    }
    if (tall) {
      down = source_.taps(resize.vertical, resize.filter, rect.y, rect.height, scratch_);
      input.rect.y = down.input_first;
      input.rect.height = down.input_count;
    }
    View in = render(index, input);
    const View out = output(request);
    if (wide && resize.filter.interpolation == Interpolation::kNearest) {
      gather(out, [&](int y) {
        return [row = in.row(tall ? down.windows[y].first : y), windows = across.windows,
                step = channels_](ptrdiff_t x) { return row + windows[x].first * step; };
      });
      return out;
    }

    // Hidden colours must not bleed into visible ones.
    const bool blends_alpha =
        channels_ == 4 && resize.filter.interpolation != Interpolation::kNearest;
    if (blends_alpha) {
      const View premultiplied = temporary(in.size());
      premultiply_alpha(in, premultiplied);
      in = premultiplied;
    }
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
  int channels_;  // At the step that is being run.
  Scratch& scratch_;
};

void render(const Plan& plan, Source& source, View out, Scratch& scratch) {
  Renderer renderer(plan, source, out.channels, scratch);
  const View result =
      renderer.render(plan.steps().size(), {{0, 0, out.width, out.height}, false, out});
  convert(result, out);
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
  for (const Patch& patch : plan.patches()) {
    paint_patch(patch, width, channels, table.item_bytes, out);
  }
}

}  // namespace spdl_nodes::image
