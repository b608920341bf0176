// The weights of a resize along one axis, equal to Pillow's.
#pragma once

#include "scratch.h"

namespace spdl_nodes::image {

// In the order of INTERPOLATIONS in vision/_arguments.py.
enum class Interpolation { kNearest, kBilinear, kBicubic, kLanczos, kBox, kHamming };

// Whose bytes a resize gives. In the order of Arithmetic in vision/_stock/plan.py.
enum class Arithmetic {
  kPillow,       // From release 13 on.
  kOlderPillow,  // The width always goes first.
  kTorch,        // On uint8 tensors: likewise, and the weights have 16 bits.
};

struct Filter {
  Interpolation interpolation = Interpolation::kBilinear;
  bool antialias = true;
  Arithmetic arithmetic = Arithmetic::kPillow;

  bool operator==(const Filter&) const = default;
};

struct Axis {
  int in_size = 0;
  int out_size = 0;
  // After reduced-scale decoding, input pixel x survives only in cell (x + offset) / reduction.
  int reduction = 1;
  int offset = 0;

  bool operator==(const Axis&) const = default;
  bool is_identity() const { return in_size == out_size && reduction == 1; }
  int cell(int x) const { return reduction == 1 ? x : (x + offset) / reduction; }
};

// Weights are fixed-point numbers with this many fraction bits. Any fewer and bicubic results
// differ from Pillow's by two levels here and there.
inline constexpr int kWeightBits = 22;
inline constexpr int kLowBits = 11;

// Two neighbouring weights, each (high << kLowBits) + low, as 16-bit multiply-adds want them.
struct WeightPair {
  int16_t high[2];
  int16_t low[2];
};

// One output pixel: a weighted sum of `count` input pixels from `first` on.
struct Window {
  int first;
  int count;
  const WeightPair* weights;  // Padded with a zero if the count is odd.
};

struct Taps {
  Window* windows;
  int count;
  int input_first;  // The input that is needed. Windows count from its start.
  int input_count;
};

// The taps for `count` output pixels from `first` on.
Taps make_taps(const Axis& axis, Filter filter, int first, int count, Scratch& scratch);

}  // namespace spdl_nodes::image
