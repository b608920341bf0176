// The header of NumPy's .npy format, versions 1 to 3.
#pragma once

#include <array>

#include "bytes.h"

namespace spdl_nodes::formats::npy {

inline constexpr uint64_t kMaxHeaderBytes = 1 << 18;
inline constexpr size_t kMaxDimensions = 64;
inline constexpr int kMaxNesting = 32;

struct Header {
  // The dtype as a Python literal: a string, or a list of fields.
  std::string descr;
  // Whether `descr` is UTF-8 rather than Latin-1.
  bool utf8;
  bool fortran_order;
  std::array<int64_t, kMaxDimensions> shape;
  size_t dimensions;
  // The product of the shape.
  int64_t count;
  uint64_t data_offset;
};

Header parse(Bytes bytes);

}  // namespace spdl_nodes::formats::npy
