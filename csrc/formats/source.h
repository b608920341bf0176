// Random access to an archive, in memory or in a file.
#pragma once

#include <vector>

#include "bytes.h"

namespace spdl_nodes::formats {

class Source {
 public:
  explicit Source(Bytes memory) : memory_(memory), size_(memory.size()) {}
  // Reads with pread, which, unlike a mapping, survives the file's being truncated meanwhile.
  explicit Source(int descriptor);

  uint64_t size() const { return size_; }
  // Gives at least `wanted` bytes from `offset`, or all that there are. They last until the next
  // call. Throws std::system_error.
  Bytes from(uint64_t offset, uint64_t wanted);

 private:
  Bytes memory_;
  uint64_t size_ = 0;
  int descriptor_ = -1;
  uint64_t window_offset_ = 0;
  std::vector<char> window_;
};

// Names, one after another.
struct PackedNames {
  std::string bytes;
  std::vector<int64_t> offsets = {0};

  void add(Bytes name) {
    bytes += name;
    offsets.push_back(bytes.size());
  }
};

}  // namespace spdl_nodes::formats
