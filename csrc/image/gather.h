// Moves whole pixels of 1 to 4 bytes.
#pragma once

#include <cstring>

#include "image.h"

namespace spdl_nodes::image {

// Copies the pixel at locate_row(y)(x) to each pixel of `out`. Both go up from 0, one by one.
template <typename LocateRow>
void gather(View out, LocateRow locate_row) {
  const auto copy = [&]<int kBytes>() {
    for (int y = 0, width = out.width; y < out.height; ++y) {
      uint8_t* row = out.row(y);
      auto locate = locate_row(y);
      for (ptrdiff_t x = 0; x < width; ++x) std::memcpy(row + x * kBytes, locate(x), kBytes);
    }
  };
  if (out.channels == 1) return copy.template operator()<1>();
  if (out.channels == 2) return copy.template operator()<2>();
  if (out.channels == 3) return copy.template operator()<3>();
  copy.template operator()<4>();
}

inline void fill_pixels(View out, const uint8_t* pixel) {
  gather(out, [=](int) { return [=](ptrdiff_t) { return pixel; }; });
}

}  // namespace spdl_nodes::image
