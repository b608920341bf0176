// The two passes of a resize. `in` holds exactly the input that the taps need.
#pragma once

#include "taps.h"

namespace spdl_nodes::image {

void resize_height(View in, const Taps& taps, View out);
void resize_width(View in, const Taps& taps, View out, Scratch& scratch);

}  // namespace spdl_nodes::image
