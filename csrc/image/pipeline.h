// One sample from start to finish: read, decode, transform, write.
#pragma once

#include <string>

#include "color.h"
#include "operations.h"
#include "picture.h"

namespace spdl_nodes::image {

struct Pipeline {
  bool exif = false;
  bool reduced_scale = true;
  bool allow_truncated = false;
  int64_t max_pixels = 0;
  std::vector<Operation> operations;
  int result_channels = 3;
  // If it has items, the result is made of them rather than of bytes.
  Table table = {nullptr, 1};

  size_t pixel_bytes() const { return result_channels * table.item_bytes; }
  // `size` is that of the stored image, which this EXIF orientation turns upright.
  Plan plan(Size size, int orientation, uint64_t seed) const;
};

// A path, an encoded image, pixels with 1 to 4 channels, or a video's frame.
using Input = std::variant<std::string, Bytes, View, Picture>;

// Contiguous pixels. Without `data`, processing allocates it and sets the size.
struct Output {
  void* data = nullptr;
  Size size;
  Memory owned;

  // Throws FormatError if `data` is given for another size.
  void reserve(Size wanted, size_t pixel_bytes);
};

// Throws FormatError, ForeignFormat, std::system_error or std::bad_alloc. Safe on many threads.
void process(const Pipeline& pipeline, const Input& input, uint64_t seed, Output& output);

// The size of the image that the operations start from. Throws as `process` does.
Size measure(const Pipeline& pipeline, const Input& input);

// libjpeg-turbo's version, or null in a build without it.
const char* libjpeg_version();

}  // namespace spdl_nodes::image
