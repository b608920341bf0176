// The inner loops of the resize. Every set of kernels gives the same bytes.
#pragma once

#include "taps.h"

namespace spdl_nodes::image {

// A strip is this many rows stored column by column, so that the kernel that resizes vertically
// also resizes horizontally, for any number of channels.
inline constexpr int kStripRows = 32;

struct Kernels {
  const char* name;
  // Row i of `out` becomes the sum of the rows of `in` that windows[i] weighs.
  void (*weigh_rows)(View in, const Window* windows, View out);
  // strip[kStripRows * x + y] is byte x of row y. A short strip is filled up with its last row.
  void (*rows_to_strip)(View rows, uint8_t* strip);
  void (*strip_to_rows)(const uint8_t* strip, View rows);
};

extern const Kernels kPortableKernels;
#ifdef __x86_64__
extern const Kernels kAvx2Kernels;
#endif

// The fastest set that this processor runs, unless SPDL_NODES_SIMD=0.
const Kernels& kernels();

}  // namespace spdl_nodes::image
