// tf.train.Example, read from protobuf's wire format.
#pragma once

#include <vector>

#include "bytes.h"

namespace spdl_nodes::formats::example {

// The numbers of the fields of tf.train.Feature.
enum class Kind { kUnset = 0, kBytes = 1, kFloat = 2, kInt64 = 3 };

struct Feature {
  Bytes name;
  Kind kind = Kind::kUnset;
  std::vector<Bytes> strings;
  // Packed float32 or int64.
  std::string numbers;
};

// Of two features with one name, the later counts.
std::vector<Feature> parse(Bytes bytes);

}  // namespace spdl_nodes::formats::example
