#pragma once

#include <optional>

#include "source.h"

namespace spdl_nodes::formats::tar {

// A sparse member, or a link that leads to nothing. It is an error only for a reader that wants it.
struct Unreadable {
  std::string name;
  // What a link to nothing names. Absent for a sparse member, or a link to one.
  std::optional<std::string> link;
  // Where its header is, and how many members of the index come before it.
  uint64_t offset, place;
};

// The regular files, and the links to them, up to the first damage.
struct Index {
  PackedNames names;
  std::vector<int64_t> offsets, sizes, ends;
  std::vector<Unreadable> unreadable;
  // Empty if the archive is whole.
  std::string damage;
};

Index build_index(Source& source);

}  // namespace spdl_nodes::formats::tar
