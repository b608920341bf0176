// A plan is what the operations do to one sample: every size known, every random choice made.
#pragma once

#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "adjust.h"
#include "patch.h"
#include "warp.h"

namespace spdl_nodes::image {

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
struct Warp {
  Matrix matrix;  // From the result to the input.
  Sampling sampling;
};

// The rest move no pixel.
struct Adjust {
  Adjustment kind;
  double amount;
};
struct Blur {
  Size kernel;
  double sigma;
};
struct Erase {
  Rect rect;
  Fill fill;
};
struct ConvertChannels {
  int from;
};

}  // namespace step

struct Step {
  std::variant<step::Crop, step::PaddedCrop, step::Resize, step::FlipHorizontal, step::FlipVertical,
               step::Transpose, step::Warp, step::Adjust, step::Blur, step::Erase,
               step::ConvertChannels>
      action;
  Size in, out;

  template <typename Action>
  const Action* as() const {
    return std::get_if<Action>(&action);
  }
  bool moves_pixels() const {
    return !as<step::Adjust>() && !as<step::Blur>() && !as<step::Erase>() &&
           !as<step::ConvertChannels>();
  }
};

class Plan {
 public:
  // Throws FormatError if the source, or later any step's result, has too many pixels.
  Plan(Size source, int64_t max_pixels);

  const std::vector<Step>& steps() const { return steps_; }
  const std::vector<Patch>& patches() const { return patches_; }
  Size source_size() const { return steps_.empty() ? size_ : steps_.front().in; }
  Size size() const { return size_; }

  void crop(Rect rect, Border border = {});
  void resize(int64_t width, int64_t height, Filter filter);
  void flip_horizontal() { add(step::FlipHorizontal{}, size_); }
  void flip_vertical() { add(step::FlipVertical{}, size_); }
  // Turns an image with this EXIF orientation upright.
  void orient(int orientation);
  // `matrix` leads from the result, which has the input's size, to the input.
  void warp(const Matrix& matrix, Sampling sampling);
  // Anticlockwise, in degrees. With `expand`, the result grows to hold the corners.
  void rotate(double angle, std::optional<Point> center, bool expand, Sampling sampling);
  void adjust(Adjustment kind, double amount) { add(step::Adjust{kind, amount}, size_); }
  void blur(Size kernel, double sigma) { add(step::Blur{kernel, sigma}, size_); }
  void erase(Rect rect, Fill fill) { add(step::Erase{rect, fill}, size_); }
  // The later steps, or the result, say how many channels there are to be.
  void convert_channels(int from) { add(step::ConvertChannels{from}, size_); }
  // Painted on the result, so no step may follow.
  void add_patch(Patch patch) { patches_.push_back(patch); }

  // How many times the first step that computes pixels shrinks them, along the axis that it
  // shrinks least. 1 unless that step is a smooth, antialiased resize.
  double shrinkage() const;
  // The same plan for a source whose pixels each stand for a `cell` of the original ones. The first
  // step that computes pixels must be a smooth resize.
  Plan with_reduced_source(Size cell) const;
  // If the first step that computes pixels is a smooth resize: the steps up to it with the crops and
  // flips that follow, which can run on each channel alone, and the rest.
  std::optional<std::pair<Plan, Plan>> split_after_resize() const;
  // The same geometry, by nearest neighbour and with another fill.
  Plan for_mask(Fill fill) const;

 private:
  void add(decltype(Step::action) action, Size out);

  std::vector<Step> steps_;
  std::vector<Patch> patches_;
  Size size_;
  int64_t max_pixels_;
};

}  // namespace spdl_nodes::image
