// The operations of spdl_nodes.vision, with torchvision's geometry and random distributions.
#pragma once

#include "plan.h"
#include "random.h"

namespace spdl_nodes::image {

struct Resize {
  Size size;
  Filter filter;

  void extend(Plan& plan, Random&) const;
};

// Keeps the aspect ratio. Either bound may be 0, for none.
struct ResizeToFit {
  int short_side, max_long_side;
  Filter filter;

  void extend(Plan& plan, Random&) const;
};

struct CenterCrop {
  Size size;

  void extend(Plan& plan, Random&) const;
};

struct RandomCrop {
  Size size;
  int left, top, right, bottom;
  bool pad_if_needed;
  Border border;

  void extend(Plan& plan, Random& random) const;
};

struct RandomResizedCrop {
  Size size;
  double min_scale, max_scale, min_ratio, max_ratio;
  Filter filter;

  void extend(Plan& plan, Random& random) const;
};

struct RandomHorizontalFlip {
  double probability;

  void extend(Plan& plan, Random& random) const;
};

struct RandomVerticalFlip {
  double probability;

  void extend(Plan& plan, Random& random) const;
};

struct Pad {
  int left, top, right, bottom;
  Border border;

  void extend(Plan& plan, Random&) const;
};

struct Range {
  double low = 0;
  double high = 0;
};

struct RandomAffine {
  Range degrees;
  Point translate;  // The most, as fractions of the size.
  Range scale, shear_x, shear_y;
  std::optional<Point> center;
  Sampling sampling;

  void extend(Plan& plan, Random& random) const;
};

struct RandomRotation {
  Range degrees;
  bool expand;
  std::optional<Point> center;
  Sampling sampling;

  void extend(Plan& plan, Random& random) const;
};

struct ColorJitter {
  std::array<std::optional<Range>, 4> ranges;  // For the first four adjustments.

  void extend(Plan& plan, Random& random) const;
};

struct RandomAdjustment {
  Adjustment kind;
  double amount, probability;

  void extend(Plan& plan, Random& random) const;
};

struct ConvertChannels {
  int from;

  void extend(Plan& plan, Random&) const;
};

struct GaussianBlur {
  Size kernel;
  Range sigma;

  void extend(Plan& plan, Random& random) const;
};

// RandAugment and TrivialAugmentWide: `count` moves, each with one of its `bins` magnitudes.
struct AutoAugment {
  static constexpr int kMoves = 14;

  int count, bins;
  std::vector<double> magnitudes;
  bool shifts_by_fraction;  // Of the image's side, rather than by pixels.
  Sampling sampling;

  void extend(Plan& plan, Random& random) const;
};

struct RandomErasing {
  double probability;
  Range scale, ratio;
  Fill fill;
  std::optional<Paint> paint;  // Instead of the fill, once the bytes have become floats.

  void extend(Plan& plan, Random& random) const;
};

// The next `count` operations run only with this probability.
struct RandomApply {
  double probability;
  int count;
};

// For FFCV: the central square whose side is this share of the shorter one.
struct CenterSquare {
  double ratio;

  void extend(Plan& plan, Random&) const;
};

// For FFCV: fills a square that lies wholly inside the image.
struct Cutout {
  int side;
  Fill fill;

  void extend(Plan& plan, Random& random) const;
};

// For videos: a box that must lie inside the image.
struct Crop {
  Rect rect;

  void extend(Plan& plan, Random&) const { plan.crop(rect); }
};

// An operation's place in this list picks its random stream: add new ones at the end.
using Operation =
    std::variant<Resize, ResizeToFit, CenterCrop, RandomCrop, RandomResizedCrop,
                 RandomHorizontalFlip, RandomVerticalFlip, Pad, RandomAffine, RandomRotation,
                 ColorJitter, RandomAdjustment, ConvertChannels, GaussianBlur, AutoAugment,
                 RandomErasing, RandomApply, CenterSquare, Cutout, Crop>;

void extend_plan(Plan& plan, const std::vector<Operation>& operations, uint64_t seed);

}  // namespace spdl_nodes::image
