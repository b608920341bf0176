#include "boxes.h"

#include <algorithm>
#include <optional>

namespace spdl_nodes::image {
namespace {

// From the step's input to its result, if the step moves pixels.
std::optional<Matrix> motion(const Step& step) {
  const double width = step.in.width, height = step.in.height;
  const auto shift = [](const auto& crop) {
    return Matrix{1, 0, -double(crop.x), 0, 1, -double(crop.y)};
  };
  if (const auto* crop = step.as<step::Crop>()) return shift(*crop);
  if (const auto* crop = step.as<step::PaddedCrop>()) return shift(*crop);
  if (const auto* warp = step.as<step::Warp>()) return warp->matrix.inverse();
  if (step.as<step::FlipHorizontal>()) return Matrix{-1, 0, width, 0, 1, 0};
  if (step.as<step::FlipVertical>()) return Matrix{1, 0, 0, 0, -1, height};
  if (step.as<step::Transpose>()) return Matrix{0, 1, 0, 1, 0, 0};
  if (step.as<step::Resize>()) {
    return Matrix{step.out.width / width, 0, 0, 0, step.out.height / height, 0};
  }
  return std::nullopt;
}

Box bounds(Box box, const Matrix& matrix) {
  const Point a = matrix({box.left, box.top}), b = matrix({box.right, box.top});
  const Point c = matrix({box.left, box.bottom}), d = matrix({box.right, box.bottom});
  const auto [left, right] = std::minmax({a.x, b.x, c.x, d.x});
  const auto [top, bottom] = std::minmax({a.y, b.y, c.y, d.y});
  return {left, top, right, bottom};
}

// Returns whether any of the span is left. One without length stays if it lies on the line.
bool clip(double& low, double& high, double size) {
  const bool is_left = low == high ? low >= 0 && low <= size : high > 0 && low < size;
  low = std::clamp(low, 0.0, size);
  high = std::clamp(high, 0.0, size);
  return is_left;
}

bool clip(Box& box, Size size) {
  return clip(box.left, box.right, size.width) && clip(box.top, box.bottom, size.height);
}

}  // namespace

Box move_box(Box box, const Plan& plan) {
  // Such a box was cut away before. It must stay as it is.
  if (box.left == 0 && box.top == 0 && box.right == 0 && box.bottom == 0) return box;
  if (!clip(box, plan.source_size())) return {};
  for (const Step& step : plan.steps()) {
    const std::optional<Matrix> matrix = motion(step);
    if (!matrix) continue;
    box = bounds(box, *matrix);
    if (!clip(box, step.out)) return {};
  }
  return box;
}

}  // namespace spdl_nodes::image
