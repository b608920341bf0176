// A ZIP's central directory, with zip64. Inflating is the caller's work.
#pragma once

#include "source.h"

namespace spdl_nodes::formats::zip {

// The end records and the longest comment fit in this much of a file's end.
inline constexpr uint64_t kTailBytes = 56 + 20 + 22 + 65535;
// Added to a member's own 16 flag bits.
inline constexpr int64_t kSymbolicLink = 1 << 16;

struct Directory {
  uint64_t offset, size, count;
  // What precedes the archive, such as a self-extractor, without being counted in its offsets.
  uint64_t shift;
};

struct Entry {
  // The member's local header and data lie between these.
  int64_t start, end;
  int64_t packed_size, size, crc, method, flags;
};

// The members but for directories. Names are as stored: UTF-8, or code page 437.
struct Index {
  PackedNames names;
  std::vector<Entry> entries;
};

Directory find_directory(Bytes tail, uint64_t file_size);
Index read_directory(Bytes bytes, const Directory& directory);
// The packed data, given the bytes from an entry's start to its end.
Bytes packed_data(Bytes member, uint64_t packed_size, uint64_t offset);

}  // namespace spdl_nodes::formats::zip
