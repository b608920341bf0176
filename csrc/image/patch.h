// Rectangles that are erased after the bytes have become floats.
#pragma once

#include "image.h"

namespace spdl_nodes::image {

// What an erased pixel may become: `count` items of the result's type for each channel.
struct Paint {
  const void* items;
  int count;  // A power of two, up to 2^16.
};

struct Patch {
  Rect rect;
  Paint paint;
  uint64_t seed;  // Picks an item for each channel of each pixel.
};

// `out` holds interleaved items of 2 or 4 bytes, `width` pixels to a row.
void paint_patch(const Patch& patch, int width, int channels, size_t item_bytes, void* out);

}  // namespace spdl_nodes::image
