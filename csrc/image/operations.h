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

// An operation's place in this list picks its random stream: add new ones at the end.
using Operation = std::variant<Resize, ResizeToFit, CenterCrop, RandomCrop, RandomResizedCrop,
                               RandomHorizontalFlip>;

void extend_plan(Plan& plan, const std::vector<Operation>& operations, uint64_t seed);

}  // namespace spdl_nodes::image
