// Takes bounding boxes through a plan's geometry.
#pragma once

#include "plan.h"

namespace spdl_nodes::image {

struct Box {
  double left, top, right, bottom;
};

// Clips after each step. A box that is cut away becomes all zeros.
Box move_box(Box box, const Plan& plan);

}  // namespace spdl_nodes::image
