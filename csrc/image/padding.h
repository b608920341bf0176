// What lies outside an image.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace spdl_nodes::image {

// In the order of PADDING_MODES in vision/_arguments.py.
enum class PaddingMode { kConstant, kEdge, kReflect, kSymmetric };

// One pixel's bytes.
using Fill = std::array<uint8_t, 4>;

struct Border {
  PaddingMode mode = PaddingMode::kConstant;
  Fill fill = {};
};

inline constexpr int kOutside = -1;

// The pixel of a line of `size` that the padding shows at `position`, or kOutside for the fill.
inline int padded_index(int position, int size, PaddingMode mode) {
  if (position >= 0 && position < size) return position;
  if (mode == PaddingMode::kConstant) return kOutside;
  if (mode == PaddingMode::kEdge || size == 1) return std::clamp(position, 0, size - 1);
  const int repeats_edge = mode == PaddingMode::kSymmetric;
  const int period = 2 * (size - 1 + repeats_edge);
  const int phase = (position % period + period) % period;
  return phase < size ? phase : period - repeats_edge - phase;
}

}  // namespace spdl_nodes::image
