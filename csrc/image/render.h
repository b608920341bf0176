// Carries out a plan from its last step backwards, so that only the pixels that reach the result
// are decoded or computed.
#pragma once

#include "color.h"
#include "plan.h"

namespace spdl_nodes::image {

class Source {
 public:
  // Called once for each render. The result is only read, and may have any number of channels.
  virtual View read(Rect rect, Scratch& scratch) = 0;
  // For a resize of what it gives. The windows are the caller's to change.
  virtual Taps taps(const Axis& axis, Filter filter, int first, int count, Scratch& scratch) {
    return make_taps(axis, filter, first, count, scratch);
  }

 protected:
  ~Source() = default;
};

class PixelSource final : public Source {
 public:
  explicit PixelSource(View pixels) : pixels_(pixels) {}
  View read(Rect rect, Scratch&) override { return pixels_.crop(rect); }

 private:
  View pixels_;
};

// Writes the result to contiguous memory: the table's items, or interleaved bytes if it has none.
void render_items(const Plan& plan, Source& source, int channels, Table table, Layout layout,
                  void* out, Scratch& scratch);

}  // namespace spdl_nodes::image
