#include "color.h"

#include <algorithm>
#include <cstring>

#include "simd.h"

namespace spdl_nodes::image {
namespace {

uint8_t scale(unsigned value, unsigned by) { return (value * by + 127) / 255; }

template <int kFrom, int kTo, typename Function>
void for_each_pixel(View from, View to, Function function) {
  for (int y = 0; y < from.height; ++y) {
    const uint8_t* in = from.row(y);
    uint8_t* out = to.row(y);
    for (ptrdiff_t x = 0; x < from.width; ++x) function(in + x * kFrom, out + x * kTo);
  }
}

template <int kFrom, int kTo>
void convert_channels(View from, View to) {
  constexpr bool kGrey = kFrom <= 2, kAlpha = kFrom % 2 == 0;
  for_each_pixel<kFrom, kTo>(from, to, [](const uint8_t* in, uint8_t* out) {
    if constexpr (kTo == 1) {
      out[0] = kGrey ? in[0] : luma(in[0], in[1], in[2]);
    } else {
      for (int c = 0; c < 3; ++c) out[c] = in[kGrey ? 0 : c];
      if constexpr (kTo == 4) out[3] = kAlpha ? in[kFrom - 1] : 255;
    }
  });
}

template <int kFrom>
void convert_from(View from, View to) {
  with_channels(to.channels, [=]<int kTo>() { convert_channels<kFrom, kTo>(from, to); });
}

template <int kChannels, typename Item>
void look_up_channels(View image, const Item* __restrict table, Layout layout,
                      Item* __restrict out) {
  const size_t plane = size_t(image.width) * image.height;
  for (int y = 0; y < image.height; ++y) {
    const uint8_t* in = image.row(y);
    if (layout == Layout::kPlanar) {
      for (int x = 0; x < image.width; ++x, ++out) {
        for (int c = 0; c < kChannels; ++c) out[c * plane] = table[256 * c + *in++];
      }
    } else {
      for (int x = 0; x < image.width; ++x) {
        for (int c = 0; c < kChannels; ++c) *out++ = table[256 * c + *in++];
      }
    }
  }
}

template <typename Item>
void look_up_items(View image, Table table, Layout layout, Item* out) {
  const Item* items = static_cast<const Item*>(table.items);
  with_channels(image.channels,
                [=]<int kChannels>() { look_up_channels<kChannels>(image, items, layout, out); });
}

}  // namespace

void convert(View from, View to) {
  if (from.channels == to.channels) {
    if (from.data == to.data) return;
    for (int y = 0; y < from.height; ++y) std::memcpy(to.row(y), from.row(y), from.row_bytes());
    return;
  }
  if (from.channels == 1 && to.channels == 3) {
    return vectorised([=] { convert_channels<1, 3>(from, to); });
  }
  if (from.channels == 3 && to.channels == 1) {
    return vectorised([=] { convert_channels<3, 1>(from, to); });
  }
  if (from.channels == 1) return convert_from<1>(from, to);
  if (from.channels == 2) return convert_from<2>(from, to);
  if (from.channels == 3) return convert_from<3>(from, to);
  convert_from<4>(from, to);
}

void inverted_cmyk_to_rgba(View image) {
  for_each_pixel<4, 4>(image, image, [](const uint8_t* in, uint8_t* out) {
    const uint8_t light = in[3];
    for (int c = 0; c < 3; ++c) out[c] = light - scale(255 - in[c], light);
    out[3] = 255;
  });
}

void premultiply_alpha(View from, View to) {
  for_each_pixel<4, 4>(from, to, [](const uint8_t* in, uint8_t* out) {
    for (int c = 0; c < 3; ++c) out[c] = scale(in[c], in[3]);
    out[3] = in[3];
  });
}

void unpremultiply_alpha(View image) {
  for_each_pixel<4, 4>(image, image, [](const uint8_t* in, uint8_t* out) {
    if (in[3] == 0 || in[3] == 255) return;
    for (int c = 0; c < 3; ++c) out[c] = std::min(255, 255 * in[c] / in[3]);
  });
}

void look_up(View image, Table table, Layout layout, void* out) {
  switch (table.item_bytes) {
    case 1: return look_up_items(image, table, layout, static_cast<uint8_t*>(out));
    case 2: return look_up_items(image, table, layout, static_cast<uint16_t*>(out));
    case 4: return look_up_items(image, table, layout, static_cast<uint32_t*>(out));
    default: return look_up_items(image, table, layout, static_cast<uint64_t*>(out));
  }
}

}  // namespace spdl_nodes::image
