// Carries out a plan from its last step backwards, so that only the pixels that reach the result
// are decoded or computed.
#pragma once

#include "plan.h"

namespace spdl_nodes::image {

class Source {
 public:
  // Called once for each render. The result is only read, and may have any number of channels.
  virtual View read(Rect rect, Scratch& scratch) = 0;

 protected:
  ~Source() = default;
};

// `out` has the plan's size.
void render(const Plan& plan, Source& source, View out, Scratch& scratch);

}  // namespace spdl_nodes::image
