#include "tfrecord.h"

#include "crc32c.h"

namespace spdl_nodes::formats::tfrecord {

uint32_t masked_crc(Bytes bytes) {
  const uint32_t crc = crc32c(bytes);
  return (crc >> 15 | crc << 17) + 0xA282EAD8;
}

bool is_header(Bytes bytes) {
  return bytes.size() >= kHeaderBytes &&
         masked_crc(bytes.substr(0, 8)) == little<uint32_t>(bytes, 8);
}

void fail_cut_off(uint64_t offset) {
  fail("The TFRecord at offset ", offset, " is cut off", kFetchAgain);
}

uint64_t read_size(Bytes header, uint64_t offset) {
  if (header.size() < kHeaderBytes) fail_cut_off(offset);
  if (!is_header(header)) {
    fail(offset ? "The TFRecord" : "This is not a TFRecord file, or the record", " at offset ",
         offset, " has a bad length checksum", kFetchAgain);
  }
  const uint64_t size = little<uint64_t>(header, 0);
  if (size >> 60) fail_cut_off(offset);  // No file is that long, and sums must not overflow.
  return size;
}

void check_data(Bytes data, Bytes trailer, uint64_t offset) {
  if (trailer.size() < kTrailerBytes) fail_cut_off(offset);
  if (masked_crc(data) != little<uint32_t>(trailer, 0)) {
    fail("The TFRecord at offset ", offset, " has a bad data checksum", kFetchAgain);
  }
}

Index build_index(Source& source) {
  Index index;
  try {
    for (uint64_t offset = 0; offset < source.size();) {
      const uint64_t size = read_size(source.from(offset, kHeaderBytes), offset);
      const uint64_t length = kHeaderBytes + size + kTrailerBytes;
      if (length > source.size() - offset) fail_cut_off(offset);
      index.offsets.push_back(offset + kHeaderBytes);
      index.sizes.push_back(size);
      offset += length;
    }
  } catch (const FormatError& error) {
    index.damage = error.what();
  }
  return index;
}

}  // namespace spdl_nodes::formats::tfrecord
