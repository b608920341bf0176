// TFRecord framing: a length, its checksum, the data, and the data's checksum.
#pragma once

#include "source.h"

namespace spdl_nodes::formats::tfrecord {

inline constexpr uint64_t kHeaderBytes = 12, kTrailerBytes = 4;

uint32_t masked_crc(Bytes bytes);
bool is_header(Bytes bytes);

// In each of these, `offset` is the place of the record's header in its file.
uint64_t read_size(Bytes header, uint64_t offset);
void check_data(Bytes data, Bytes trailer, uint64_t offset);
[[noreturn]] void fail_cut_off(uint64_t offset);

// Where each record's data lies, up to the first damage. The data is not read.
struct Index {
  std::vector<int64_t> offsets, sizes;
  std::string damage;
};

Index build_index(Source& source);

}  // namespace spdl_nodes::formats::tfrecord
