// torchvision's Gaussian blur, in two passes.
#pragma once

#include "scratch.h"

namespace spdl_nodes::image {

// The kernel's sides are odd. The image is reflected at its edges. `in` may be `out`.
void gaussian_blur(View in, View out, Size kernel, double sigma, Scratch& scratch);

}  // namespace spdl_nodes::image
