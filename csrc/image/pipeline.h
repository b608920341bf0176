// One sample from start to finish: read, decode, transform, write.
#pragma once

#include <string>

#include "operations.h"

namespace spdl_nodes::image {

struct Pipeline {
  int channels = 3;
  bool exif = false;
  bool reduced_scale = true;
  bool allow_truncated = false;
  int64_t max_pixels = 0;
  std::vector<Operation> operations;
  // If set, the result is float32: table[256 * channel + value].
  const float* table = nullptr;

  size_t pixel_bytes() const { return channels * (table ? sizeof(float) : 1); }
};

// A path, an encoded image, or pixels with 1 to 4 channels.
using Input = std::variant<std::string, Bytes, View>;

// Contiguous pixels. Without `data`, processing allocates it and sets the size.
struct Output {
  void* data = nullptr;
  Size size;
  Memory owned;
};

// Throws FormatError, ForeignFormat, std::system_error or std::bad_alloc. Safe on many threads.
void process(const Pipeline& pipeline, const Input& input, uint64_t seed, Output& output);

// libjpeg-turbo's version, or null in a build without it.
const char* libjpeg_version();

}  // namespace spdl_nodes::image
