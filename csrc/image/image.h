// The vocabulary of the image path: geometry, views of pixels, errors and limits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace spdl_nodes::image {

inline constexpr int64_t kMaxFileBytes = int64_t{1} << 30;
// Keeps coordinates far from overflow, and a strip of rows small.
inline constexpr int kMaxSide = 1 << 20;

struct Size {
  int width = 0;
  int height = 0;

  bool operator==(const Size&) const = default;
};

struct Rect {
  int x = 0;
  int y = 0;
  int width = 0;
  int height = 0;

  Size size() const { return {width, height}; }
};

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;
};

// Interleaved 8-bit pixels that something else owns. The stride may be negative.
struct View {
  uint8_t* data = nullptr;
  int width = 0;
  int height = 0;
  int channels = 0;
  ptrdiff_t stride = 0;

  Size size() const { return {width, height}; }
  int row_bytes() const { return width * channels; }
  uint8_t* row(int y) const { return data + y * stride; }
  View crop(Rect rect) const {
    return {row(rect.y) + rect.x * channels, rect.width, rect.height, channels, stride};
  }
  View upside_down() const { return {row(height - 1), width, height, channels, -stride}; }
};

// The sample is damaged or past a limit. The message gives the cause and the fix.
struct FormatError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The sample may be fine, but another decoder has to turn it into pixels.
struct ForeignFormat {};

inline int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

inline std::string describe(int64_t width, int64_t height) {
  return std::to_string(width) + "x" + std::to_string(height);
}

// Throws unless an image of this size, which `subject` names, may be held in memory.
inline Size checked_size(int64_t width, int64_t height, int64_t max_pixels, const char* subject) {
  const bool too_long = width > kMaxSide || height > kMaxSide;
  if (!too_long && width * height <= max_pixels) {
    return {static_cast<int>(width), static_cast<int>(height)};
  }
  const std::string limit =
      too_long ? std::to_string(kMaxSide) + " pixels a side"
               : std::to_string(max_pixels) + " pixels; if that is intended, raise max_pixels";
  throw FormatError(std::string(subject) + " is " + describe(width, height) +
                    ", over the limit of " + limit);
}

}  // namespace spdl_nodes::image
