// Resamples an image through an affine map, giving Pillow's bytes.
#pragma once

#include "affine.h"
#include "padding.h"
#include "taps.h"

namespace spdl_nodes::image {

struct Sampling {
  Interpolation interpolation = Interpolation::kNearest;  // Or bilinear, or bicubic.
  Fill fill = {};
};

// `matrix` leads from `out` to `in`.
void warp(View in, View out, const Matrix& matrix, Sampling sampling, Scratch& scratch);

}  // namespace spdl_nodes::image
