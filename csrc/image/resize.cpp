#include "resize.h"

#include <algorithm>

#include "kernels.h"

namespace spdl_nodes::image {

void resize_height(View in, const Taps& taps, View out) {
  kernels().weigh_rows(in, taps.windows, out);
}

void resize_width(View in, const Taps& taps, View out, Scratch& scratch) {
  const Kernels& run = kernels();
  // A strip is the transposed image of its rows.
  const View in_strip = scratch.take_image({kStripRows, in.width}, in.channels);
  const View out_strip = scratch.take_image({kStripRows, out.width}, in.channels);
  for (int y = 0; y < in.height; y += kStripRows) {
    const int rows = std::min(kStripRows, in.height - y);
    run.rows_to_strip(in.crop({0, y, in.width, rows}), in_strip.data);
    run.weigh_rows(in_strip, taps.windows, out_strip);
    run.strip_to_rows(out_strip.data, out.crop({0, y, out.width, rows}));
  }
}

}  // namespace spdl_nodes::image
