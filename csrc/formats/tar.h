// Tar headers: v7, ustar, GNU and PAX.
#pragma once

#include "bytes.h"

namespace spdl_nodes::formats::tar {

inline constexpr uint64_t kBlock = 512;
// For all the extended headers of one member together.
inline constexpr uint64_t kMaxHeaderBytes = 1 << 20;
inline constexpr uint64_t kMaxNameBytes = 65535;

enum class Kind { kFile, kHardLink, kSymbolicLink, kDirectory, kSparse, kOther };

// Its offsets count from its first header.
struct Entry {
  Kind kind;
  std::string name, link;
  uint64_t start, size;
  // Where the next header is.
  uint64_t end;

  bool is_link() const { return kind == Kind::kHardLink || kind == Kind::kSymbolicLink; }
};

enum class Found { kEntry, kNeedsMore, kEnd };

bool is_header(Bytes bytes);

// Reads the headers that `bytes` starts with; the entry's data may lie beyond it. Padding is an
// entry of Kind::kOther. `offset` is the place of `bytes` in the archive, and `last` says that
// nothing follows it.
Found read_entry(Bytes bytes, uint64_t offset, bool last, Entry& entry);

[[noreturn]] void fail_cut_off(const Entry& entry, uint64_t offset);

}  // namespace spdl_nodes::formats::tar
