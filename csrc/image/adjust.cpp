#include "adjust.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "color.h"
#include "simd.h"

namespace spdl_nodes::image {
namespace {

// Goes from `base` towards `value`, and past it if the factor is over 1.
uint8_t blend(int base, int value, float factor) {
  const int blended = static_cast<int>(float(base) + factor * float(value - base));
  return std::min(std::max(blended, 0), 255);
}

// A larger factor gives the same bytes, but could overflow.
float blend_factor(double amount) { return static_cast<float>(std::min(amount, 256.0)); }

template <typename Function>
void map_bytes(View in, View out, Function function) {
  vectorised([=] {
    const Function local = function;
    for (int y = 0, bytes = in.row_bytes(); y < in.height; ++y) {
      const uint8_t* from = in.row(y);
      uint8_t* to = out.row(y);
      SPDL_NODES_INDEPENDENT
      for (int x = 0; x < bytes; ++x) to[x] = local(from[x]);
    }
  });
}

constexpr int kBlock = 32;
using Plane = uint8_t[kBlock];

// Calls function(red, green, blue), which changes them, for each block of a colour image's pixels.
template <typename Function>
void map_colors(View in, View out, Function function) {
  if (in.channels == 1) return convert(in, out);
  vectorised([=] {
    const Function local = function;
    const int width = in.width, channels = in.channels;
    for (int y = 0; y < in.height; ++y) {
      for (int x = 0; x < width; x += kBlock) {
        const int count = std::min(kBlock, width - x);
        const uint8_t* from = in.row(y) + x * channels;
        uint8_t* to = out.row(y) + x * channels;
        const bool is_plain = count == kBlock && channels == 3;
        Plane red = {}, green = {}, blue = {};
        const auto split = [&](int pixels, int step) {
          for (int i = 0; i < pixels; ++i) {
            red[i] = from[step * i], green[i] = from[step * i + 1], blue[i] = from[step * i + 2];
          }
        };
        const auto merge = [&](int pixels, int step) {
          for (int i = 0; i < pixels; ++i) {
            to[step * i] = red[i], to[step * i + 1] = green[i], to[step * i + 2] = blue[i];
          }
        };
        is_plain ? split(kBlock, 3) : split(count, channels);
        local(red, green, blue);
        is_plain ? merge(kBlock, 3) : merge(count, channels);
      }
    }
  });
}

void blend_with_level(View in, View out, int level, float factor) {
  map_bytes(in, out, [=](int value) { return blend(level, value, factor); });
}

int mean_luma(View in) {
  uint64_t total = 0;
  with_channels(in.channels, [&]<int kChannels>() {
    vectorised([&total, in] {
      for (int y = 0; y < in.height; ++y) {
        const uint8_t* pixel = in.row(y);
        uint32_t sum = 0;
        for (int x = 0; x < in.width; ++x, pixel += kChannels) {
          sum += kChannels == 1 ? pixel[0] : luma(pixel[0], pixel[1], pixel[2]);
        }
        total += sum;
      }
    });
  });
  return static_cast<int>(double(total) / (double(in.width) * in.height) + 0.5);
}

void saturate(View in, View out, float factor) {
  map_colors(in, out, [=](Plane& red, Plane& green, Plane& blue) {
    if (factor == 0) {
      for (int i = 0; i < kBlock; ++i) {
        red[i] = green[i] = blue[i] = luma(red[i], green[i], blue[i]);
      }
      return;
    }
    for (int i = 0; i < kBlock; ++i) {
      const int grey = luma(red[i], green[i], blue[i]);
      red[i] = blend(grey, red[i], factor);
      green[i] = blend(grey, green[i], factor);
      blue[i] = blend(grey, blue[i], factor);
    }
  });
}

// Each loop keeps to the narrowest type that it can, as more of those fit in a vector.
struct Hsv {
  Plane hue, saturation, value;

  // The hue is rounded at the same points as Pillow's, which decides ties.
  Hsv(const Plane& red, const Plane& green, const Plane& blue) {
    Plane range, below_peak;  // The latter is the middle channel's.
    int8_t start[kBlock], direction[kBlock];  // The hue is start + direction * below_peak / range.
    for (int i = 0; i < kBlock; ++i) {
      const uint8_t r = red[i], g = green[i], b = blue[i], peak = std::max(r, std::max(g, b));
      const uint8_t ahead = r == peak ? g : g == peak ? b : r;
      const uint8_t behind = r == peak ? b : g == peak ? r : g;
      const int8_t centre = r == peak ? 0 : g == peak ? 2 : 4;
      value[i] = peak;
      range[i] = peak - std::min(ahead, behind);
      below_peak[i] = peak - std::max(ahead, behind);
      direction[i] = ahead >= behind ? -1 : 1;
      start[i] = centre - direction[i];
    }
    for (int i = 0; i < kBlock; ++i) {
      const float spread = range[i], divisor = std::max<uint8_t>(range[i], 1);
      saturation[i] = int(255 * spread / float(std::max<uint8_t>(value[i], 1)));
      const float sixths = float(start[i]) + float(direction[i]) * (float(below_peak[i]) / divisor);
      const float turns = sixths / 6 + (sixths < 0 ? 1.0f : 0.0f);
      // 255 * turns, rounded down, without the error of a product.
      const int whole = int(256 * turns);
      hue[i] = whole - (256 * turns - float(whole) < turns);
    }
  }

  // Rounds quotients of whole numbers.
  void to_rgb(Plane& red, Plane& green, Plane& blue) const {
    Plane sector, part, low, middle;
    uint16_t chroma[kBlock];
    for (int i = 0; i < kBlock; ++i) {
      const uint16_t sixths = 6 * hue[i], whole = sixths / 255;
      sector[i] = whole;
      part[i] = whole & 1 ? sixths - 255 * whole : 255 - (sixths - 255 * whole);
      chroma[i] = value[i] * saturation[i];
      low[i] = value[i] - uint16_t(chroma[i] + 127) / 255;
    }
    for (int i = 0; i < kBlock; ++i) {
      middle[i] = value[i] - (uint32_t(chroma[i]) * part[i] + 65025 / 2) / 65025;
    }
    for (int i = 0; i < kBlock; ++i) {
      const uint8_t high = value[i], between = middle[i], least = low[i];
      // Red peaks in sectors 5 and 0. Green is two sectors behind it, and blue four.
      const auto level = [=](uint8_t place) {
        const uint8_t wrapped = std::min<uint8_t>(place, place - 6);
        const uint8_t distance = std::min<uint8_t>(wrapped, 5 - wrapped);
        return distance == 0 ? high : distance == 1 ? between : least;
      };
      red[i] = level(sector[i]);
      green[i] = level(sector[i] + 4);
      blue[i] = level(sector[i] + 2);
    }
  }
};

void turn_hue(View in, View out, int shift) {
  map_colors(in, out, [=](Plane& red, Plane& green, Plane& blue) {
    Hsv block(red, green, blue);
    for (uint8_t& hue : block.hue) hue += shift;
    block.to_rgb(red, green, blue);
  });
}

// Blends with a 3x3 mean that weighs the centre five times. The outermost pixels stay.
void sharpen(View in, View out, float factor) {
  vectorised([=] {
    const int bytes = in.row_bytes(), step = in.channels;
    const float local_factor = factor;
    for (int y = 0; y < in.height; ++y) {
      const uint8_t* row = in.row(y);
      uint8_t* to = out.row(y);
      std::memcpy(to, row, bytes);
      if (y == 0 || y == in.height - 1) continue;
      const uint8_t *above = in.row(y - 1), *below = in.row(y + 1);
      const auto column = [=](ptrdiff_t x) { return uint16_t(above[x] + row[x] + below[x]); };
      SPDL_NODES_INDEPENDENT
      for (ptrdiff_t x = step; x < bytes - step; ++x) {
        const uint16_t sum = column(x - step) + column(x) + column(x + step) + 4 * row[x] + 6;
        to[x] = blend(uint16_t(sum / 13), row[x], local_factor);
      }
    }
  });
}

using Histogram = std::array<uint64_t, 256>;
using Levels = std::array<uint8_t, 256>;

int highest_level(const Histogram& counts) {
  int level = 255;
  while (!counts[level]) --level;
  return level;
}

void stretch_levels(const Histogram& counts, Levels& levels) {
  const int high = highest_level(counts);
  int low = 0;
  while (!counts[low]) ++low;
  if (low == high) return;
  const double scale = 255.0 / (high - low), offset = -low * scale;
  for (int i = 0; i < 256; ++i) levels[i] = std::clamp(int(i * scale + offset), 0, 255);
}

void equalize_levels(const Histogram& counts, Levels& levels) {
  const auto top = counts.begin() + highest_level(counts);
  const uint64_t step = std::accumulate(counts.begin(), top, uint64_t{0}) / 255;
  if (!step) return;
  uint64_t level = 0, rest = step / 2;  // The quotient and remainder of the pixels below.
  for (int i = 0; i < 256; rest += counts[i++]) {
    for (; rest >= step; rest -= step) ++level;
    levels[i] = std::min<uint64_t>(level, 255);
  }
}

// Maps each channel by the levels that `choose` makes of its histogram.
void map_by_histogram(View in, View out, void (*choose)(const Histogram&, Levels&)) {
  with_channels(in.channels, [=]<int kChannels>() {
    const int width = in.width;
    // Neighbours are often equal, so they count apart rather than wait for each other.
    Histogram counts[2 * kChannels] = {};
    for (int y = 0; y < in.height; ++y) {
      const uint8_t* from = in.row(y);
      for (int x = 1; x < width; x += 2) {
        for (Histogram& each : counts) ++each[*from++];
      }
      for (int c = 0; c < width % 2 * kChannels; ++c) ++counts[c][*from++];
    }
    Levels levels[kChannels];
    for (int c = 0; c < kChannels; ++c) {
      for (int i = 0; i < 256; ++i) counts[c][i] += counts[kChannels + c][i], levels[c][i] = i;
      choose(counts[c], levels[c]);
    }
    for (int y = 0; y < in.height; ++y) {
      const uint8_t* from = in.row(y);
      uint8_t* to = out.row(y);
      for (int x = 0; x < width; ++x) {
        for (const Levels& each : levels) *to++ = each[*from++];
      }
    }
  });
}

// May spoil alpha.
void adjust_colors(Adjustment kind, double amount, View in, View out) {
  switch (kind) {
    case Adjustment::kBrightness: return blend_with_level(in, out, 0, blend_factor(amount));
    case Adjustment::kContrast:
      return blend_with_level(in, out, mean_luma(in), blend_factor(amount));
    case Adjustment::kSaturation: return saturate(in, out, blend_factor(amount));
    case Adjustment::kHue: return turn_hue(in, out, static_cast<int>(amount * 255));
    case Adjustment::kSharpness: return sharpen(in, out, blend_factor(amount));
    case Adjustment::kPosterize: {
      const uint8_t kept = 0xFF00 >> static_cast<int>(amount);
      return map_bytes(in, out, [=](uint8_t value) { return value & kept; });
    }
    case Adjustment::kSolarize:
    case Adjustment::kInvert: {
      const double threshold = kind == Adjustment::kInvert ? 0 : std::max(std::ceil(amount), 0.0);
      if (threshold > 255) return convert(in, out);
      return map_bytes(in, out, [first = uint8_t(threshold)](uint8_t value) {
        return value < first ? value : uint8_t(~value);
      });
    }
    case Adjustment::kAutocontrast: return map_by_histogram(in, out, stretch_levels);
    case Adjustment::kEqualize: return map_by_histogram(in, out, equalize_levels);
  }
}

}  // namespace

bool is_pointwise(Adjustment kind) {
  return kind != Adjustment::kContrast && kind != Adjustment::kSharpness &&
         kind != Adjustment::kAutocontrast && kind != Adjustment::kEqualize;
}

void adjust(Adjustment kind, double amount, View in, View out, Scratch& scratch) {
  if (in.channels != 4) return adjust_colors(kind, amount, in, out);
  const View alpha = scratch.take_image(in.size(), 1);
  for (int y = 0; y < in.height; ++y) {
    for (int x = 0; x < in.width; ++x) alpha.row(y)[x] = in.row(y)[4 * x + 3];
  }
  adjust_colors(kind, amount, in, out);
  for (int y = 0; y < in.height; ++y) {
    for (int x = 0; x < in.width; ++x) out.row(y)[4 * x + 3] = alpha.row(y)[x];
  }
}

}  // namespace spdl_nodes::image
