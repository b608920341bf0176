#pragma once

#include "source.h"

namespace spdl_nodes::formats::tar {

// The regular files, and the links to them, up to the first damage.
struct Index {
  PackedNames names;
  std::vector<int64_t> offsets, sizes, ends;
  // Empty if the archive is whole.
  std::string damage;
};

Index build_index(Source& source);

}  // namespace spdl_nodes::formats::tar
