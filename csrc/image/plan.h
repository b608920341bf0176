// A plan is what the operations do to one sample: every size known, every random choice made.
#pragma once

#include <array>
#include <variant>
#include <vector>

#include "taps.h"

namespace spdl_nodes::image {

// In the order of PADDING_MODES in vision/_arguments.py.
enum class PaddingMode { kConstant, kEdge, kReflect, kSymmetric };

struct Border {
  PaddingMode mode = PaddingMode::kConstant;
  std::array<uint8_t, 4> fill = {};
};

namespace step {

struct Crop {
  int x, y;
};
// A crop that reaches outside its input.
struct PaddedCrop {
  int x, y;
  Border border;
};
struct Resize {
  Axis horizontal, vertical;
  Filter filter;
  bool vertical_first;
};
struct FlipHorizontal {};
struct FlipVertical {};
struct Transpose {};

}  // namespace step

struct Step {
  std::variant<step::Crop, step::PaddedCrop, step::Resize, step::FlipHorizontal, step::FlipVertical,
               step::Transpose>
      action;
  Size in, out;
};

class Plan {
 public:
  // Throws FormatError if the source, or later any step's result, has too many pixels.
  Plan(Size source, int64_t max_pixels);

  const std::vector<Step>& steps() const { return steps_; }
  Size size() const { return size_; }

  void crop(Rect rect, Border border = {});
  void resize(int64_t width, int64_t height, Filter filter);
  void flip_horizontal() { add(step::FlipHorizontal{}, size_); }
  void flip_vertical() { add(step::FlipVertical{}, size_); }
  // Turns an image with this EXIF orientation upright.
  void orient(int orientation);

  // How many times the first step that computes pixels shrinks them, along the axis that it
  // shrinks least. 1 unless that step is a smooth, antialiased resize.
  double shrinkage() const;
  // The same plan for a source whose pixels are means of `factor` x `factor` original ones. The
  // factor must not exceed `shrinkage()`.
  Plan with_reduced_source(int factor) const;

 private:
  void add(decltype(Step::action) action, Size out);

  std::vector<Step> steps_;
  Size size_;
  int64_t max_pixels_;
};

}  // namespace spdl_nodes::image
