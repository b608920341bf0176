// Per-pixel conversions. Each gives the same bytes as Pillow's.
#pragma once

#include "image.h"

namespace spdl_nodes::image {

// BT.601 weights in 16-bit fixed point.
inline int luma(int red, int green, int blue) {
  return (19595 * red + 38470 * green + 7471 * blue + (1 << 15)) >> 16;
}

// From L, LA, RGB or RGBA to L, RGB or RGBA, by the number of channels. The sizes are equal.
void convert(View from, View to);

// Turns the inverted CMYK that JPEG files hold into opaque RGBA.
void inverted_cmyk_to_rgba(View image);

void premultiply_alpha(View from, View to);
void unpremultiply_alpha(View image);

// 256 items for each channel.
struct Table {
  const void* items;
  size_t item_bytes;  // 1, 2, 4 or 8.
};

enum class Layout { kInterleaved, kPlanar };

// Writes item 256 * channel + value for each byte of the image.
void look_up(View image, Table table, Layout layout, void* out);

}  // namespace spdl_nodes::image
