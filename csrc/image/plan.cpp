#include "plan.h"

#include <algorithm>
#include <cmath>

namespace spdl_nodes::image {
namespace {

// One axis of an image, in original pixels, laid over the cells of a reduced decode.
struct Span {
  int factor;
  int offset;  // Of the first pixel within the first cell.
  int length;

  int cells() const { return ceil_div(offset + length, factor); }
  void flip() { offset = cells() * factor - offset - length; }
  // Returns the first cell that is kept.
  int crop(int start, int new_length) {
    const int position = offset + start;
    offset = position % factor;
    length = new_length;
    return position / factor;
  }
  Axis resized_to(int size) const { return {length, size, factor, offset}; }
};

}  // namespace

Plan::Plan(Size source, int64_t max_pixels)
    : size_(checked_size(source.width, source.height, max_pixels, "the image")),
      max_pixels_(max_pixels) {}

void Plan::add(decltype(Step::action) action, Size out) {
  steps_.push_back({action, size_, out});
  size_ = out;
}

void Plan::crop(Rect rect, Border border) {
  const bool inside = rect.x >= 0 && rect.y >= 0 && rect.x + rect.width <= size_.width &&
                      rect.y + rect.height <= size_.height;
  if (inside) return add(step::Crop{rect.x, rect.y}, rect.size());
  add(step::PaddedCrop{rect.x, rect.y, border},
      checked_size(rect.width, rect.height, max_pixels_, "the padded image"));
}

void Plan::resize(int64_t width, int64_t height, Filter filter) {
  const Size in = size_, out = checked_size(width, height, max_pixels_, "the resized image");
  if (in == out) return;
  // The first pass rounds to bytes, so the order shows in the result. This is Pillow 13's order.
  const bool vertical_first = filter.arithmetic == Arithmetic::kPillow && in.height > out.height &&
                              in.height - out.height > 2 * (in.width - out.width);
  checked_size(vertical_first ? in.width : out.width, vertical_first ? out.height : in.height,
               max_pixels_, "the half-resized image");
  add(step::Resize{{in.width, out.width}, {in.height, out.height}, filter, vertical_first}, out);
}

void Plan::orient(int orientation) {
  const auto is_any = [&](auto... values) { return ((orientation == values) || ...); };
  if (is_any(5, 6, 7, 8)) add(step::Transpose{}, {size_.height, size_.width});
  if (is_any(3, 4, 7, 8)) flip_vertical();
  if (is_any(2, 3, 6, 7)) flip_horizontal();
}

void Plan::warp(const Matrix& matrix, Sampling sampling) {
  const auto is_whole = [](double shift) {
    return std::abs(shift) <= kMaxSide && shift == std::trunc(shift);
  };
  const bool only_shifts = matrix.xx == 1 && matrix.xy == 0 && matrix.yx == 0 && matrix.yy == 1;
  if (only_shifts && is_whole(matrix.x0) && is_whole(matrix.y0)) {
    return crop({int(matrix.x0), int(matrix.y0), size_.width, size_.height},
                {PaddingMode::kConstant, sampling.fill});
  }
  add(step::Warp{matrix, sampling}, size_);
}

void Plan::rotate(double angle, std::optional<Point> center, bool expand, Sampling sampling) {
  angle = std::fmod(angle, 360);
  if (angle < 0) angle += 360;
  if (!center) {
    const bool may_transpose = expand || size_.width == size_.height;
    if (angle == 0) return;
    if (angle == 180) return orient(3);
    if (angle == 90 && may_transpose) return orient(8);
    if (angle == 270 && may_transpose) return orient(6);
  }
  const double width = size_.width, height = size_.height;
  Matrix matrix = rotation_matrix(angle, center.value_or(Point{width / 2, height / 2}));
  if (!expand) return warp(matrix, sampling);

  const Point a = matrix({0, 0}), b = matrix({width, 0});
  const Point c = matrix({0, height}), d = matrix({width, height});
  const auto span = [](std::initializer_list<double> values) {
    return int64_t(std::ceil(std::max(values)) - std::floor(std::min(values)));
  };
  const Size out = checked_size(span({a.x, b.x, c.x, d.x}), span({a.y, b.y, c.y, d.y}), max_pixels_,
                                "the rotated image");
  const Point origin = matrix({(width - out.width) / 2, (height - out.height) / 2});
  matrix.x0 = origin.x;
  matrix.y0 = origin.y;
  add(step::Warp{matrix, sampling}, out);
}

double Plan::shrinkage() const {
  for (const Step& step : steps_) {
    if (step.as<step::PaddedCrop>() || step.as<step::Warp>() || !step.moves_pixels()) break;
    if (const auto* resize = step.as<step::Resize>()) {
      const Interpolation kind = resize->filter.interpolation;
      const bool smooth = kind != Interpolation::kNearest && kind != Interpolation::kBox;
      if (!smooth || !resize->filter.antialias) break;
      return std::min(double(step.in.width) / step.out.width,
                      double(step.in.height) / step.out.height);
    }
  }
  return 1;
}

Plan Plan::with_reduced_source(Size cell) const {
  Plan reduced = *this;
  Span across = {cell.width, 0, source_size().width}, down = {cell.height, 0, source_size().height};
  for (Step& step : reduced.steps_) {
    step.in = {across.cells(), down.cells()};
    if (auto* resize = std::get_if<step::Resize>(&step.action)) {
      resize->horizontal = across.resized_to(step.out.width);
      resize->vertical = down.resized_to(step.out.height);
      break;
    }
    if (auto* crop = std::get_if<step::Crop>(&step.action)) {
      *crop = {across.crop(crop->x, step.out.width), down.crop(crop->y, step.out.height)};
    } else if (step.as<step::FlipHorizontal>()) {
      across.flip();
    } else if (step.as<step::FlipVertical>()) {
      down.flip();
    } else if (step.as<step::Transpose>()) {
      std::swap(across, down);
    }
    step.out = {across.cells(), down.cells()};
  }
  return reduced;
}

std::optional<std::pair<Plan, Plan>> Plan::split_after_resize() const {
  const auto computes = [](const Step& step) {
    return !step.as<step::Crop>() && !step.as<step::FlipHorizontal>() &&
           !step.as<step::FlipVertical>() && !step.as<step::Transpose>();
  };
  const auto first = std::find_if(steps_.begin(), steps_.end(), computes);
  const auto* resize = first == steps_.end() ? nullptr : first->as<step::Resize>();
  if (!resize || resize->filter.interpolation == Interpolation::kNearest) return std::nullopt;

  const auto end = std::find_if(first + 1, steps_.end(), computes);
  Plan head(source_size(), max_pixels_), rest = *this;
  for (auto step = steps_.begin(); step != end; ++step) head.add(step->action, step->out);
  // The pass over the width costs more for each pixel, so it gets the fewer rows.
  std::get<step::Resize>(head.steps_[first - steps_.begin()].action).vertical_first =
      first->out.height < first->in.height;
  rest.steps_.assign(end, steps_.end());
  return std::pair(std::move(head), std::move(rest));
}

Plan Plan::for_mask(Fill fill) const {
  Plan mask(source_size(), max_pixels_);
  for (Step step : steps_) {
    if (auto* crop = std::get_if<step::PaddedCrop>(&step.action)) crop->border.fill = fill;
    if (auto* resize = std::get_if<step::Resize>(&step.action)) {
      resize->filter.interpolation = Interpolation::kNearest;
    }
    if (auto* warp = std::get_if<step::Warp>(&step.action)) {
      warp->sampling = {Interpolation::kNearest, fill};
    }
    if (step.moves_pixels()) mask.add(step.action, step.out);
  }
  return mask;
}

}  // namespace spdl_nodes::image
