// Changes of colour. Each gives Pillow's bytes, and leaves alpha as it is.
#pragma once

#include "scratch.h"

namespace spdl_nodes::image {

// In the order of Adjustment in vision/_arguments.py.
enum class Adjustment {
  kBrightness,    // By a factor.
  kContrast,      // Likewise.
  kSaturation,    // Likewise.
  kHue,           // By a fraction of a turn.
  kSharpness,     // By a factor.
  kPosterize,     // To a number of bits.
  kSolarize,      // From a level on.
  kAutocontrast,
  kEqualize,
  kInvert,
};
inline constexpr int kAdjustments = 10;

// A pixel's new value depends on no other pixel.
bool is_pointwise(Adjustment kind);
// `in` may be `out`.
inline bool works_in_place(Adjustment kind) { return kind != Adjustment::kSharpness; }

void adjust(Adjustment kind, double amount, View in, View out, Scratch& scratch);

}  // namespace spdl_nodes::image
