#include "flac.h"

#include <optional>
#include <vector>

#include "flac_subframe.h"
#include "simd.h"

namespace spdl_nodes::audio::flac {
namespace {

constexpr unsigned kLeftSide = 8, kSideRight = 9, kMidSide = 10;

uint8_t crc8(Bytes bytes) {
  uint8_t crc = 0;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = uint8_t(crc << 1 ^ (crc & 0x80 ? 0x07 : 0));
  }
  return crc;
}

// [n][byte] is the checksum of `byte` followed by n zero bytes.
constexpr auto kCrc16 = [] {
  std::array<std::array<uint16_t, 256>, 8> table = {};
  for (unsigned byte = 0; byte < 256; ++byte) {
    uint16_t crc = uint16_t(byte << 8);
    for (auto& row : table) {
      for (int bit = 0; bit < 8; ++bit) crc = uint16_t(crc << 1 ^ (crc & 0x8000 ? 0x8005 : 0));
      row[byte] = crc;
    }
  }
  return table;
}();

uint16_t crc16(Bytes bytes) {
  uint16_t crc = 0;
  size_t i = 0;
  for (; i + 8 <= bytes.size(); i += 8) {
    crc = kCrc16[7][bytes[i] ^ crc >> 8] ^ kCrc16[6][bytes[i + 1] ^ (crc & 0xFF)];
    for (size_t k = 2; k < 8; ++k) crc ^= kCrc16[7 - k][bytes[i + k]];
  }
  for (; i < bytes.size(); ++i) crc = uint16_t(crc << 8 ^ kCrc16[0][bytes[i] ^ crc >> 8]);
  return crc;
}

struct Header {
  size_t offset, body;
  int64_t first;
  unsigned count, assignment;
};

// The frame's or sample's number, which is coded like a character of UTF-8.
int64_t read_number(Bits& bits) {
  const uint8_t lead = uint8_t(bits.take(8));
  const int size = std::countl_one(lead);
  int64_t number = lead & 0x7F >> size;
  for (int i = 1; i < size; ++i) number = number << 6 | (bits.take(8) & 0x3F);
  return number;
}

unsigned read_block_size(Bits& bits, unsigned code) {
  if (code == 6 || code == 7) return bits.take(code == 6 ? 8 : 16) + 1;
  return code == 1 ? 192 : code < 6 ? 144 << code : 1 << code;
}

std::optional<Header> read_header(const Stream& stream, size_t offset) {
  constexpr unsigned kWidths[] = {0, 8, 12, 99, 16, 20, 24, 32};
  Bits bits(stream.frames, offset);
  if (bits.take(15) != 0x7FFC) return {};
  const bool numbers_samples = bits.take(1);
  const unsigned size_code = bits.take(4), rate_code = bits.take(4), assignment = bits.take(4);
  const unsigned width = kWidths[bits.take(3)];
  if (bits.take(1) || size_code == 0 || rate_code == 15 || assignment > kMidSide) return {};
  if ((assignment < kLeftSide ? assignment + 1 : 2) != stream.channels) return {};
  if (width && width != stream.bits) return {};
  const int64_t first = read_number(bits) * (numbers_samples ? 1 : stream.block_size);
  const unsigned count = read_block_size(bits, size_code);
  bits.take((rate_code == 12 ? 8 : rate_code > 12 ? 16 : 0) + 8);
  if (bits.is_spent() || crc8(stream.frames.subspan(offset, bits.offset() - offset))) return {};
  return Header{offset, bits.offset(), first, count, assignment};
}

void restore_stereo(unsigned assignment, unsigned count, int32_t* left, int32_t* right) {
  for (unsigned i = 0; i < count; ++i) {
    const uint32_t a = left[i], b = right[i];
    if (assignment == kLeftSide) right[i] = int32_t(a - b);
    if (assignment == kSideRight) left[i] = int32_t(a + b);
    if (assignment == kMidSide) {
      const uint32_t lower = a - uint32_t(right[i] >> 1);
      left[i] = int32_t(lower + b);
      right[i] = int32_t(lower);
    }
  }
}

// Fills `block` with each channel in turn. Returns the offset of the next frame.
std::optional<size_t> read_frame(const Stream& stream, const Header& header,
                                 std::vector<int32_t>& block) {
  const unsigned count = header.count, assignment = header.assignment;
  block.resize(size_t(stream.channels) * count);
  Bits bits(stream.frames, header.body);
  for (unsigned channel = 0; channel < stream.channels; ++channel) {
    const bool is_side = assignment >= kLeftSide && channel == (assignment != kSideRight);
    if (!read_subframe(bits, stream.bits + is_side, count, &block[channel * count])) return {};
  }
  const size_t end = bits.offset() + sizeof(uint16_t);
  if (end > stream.frames.size()) return {};
  if (crc16(stream.frames.subspan(header.offset, end - header.offset))) return {};
  if (assignment >= kLeftSide) restore_stereo(assignment, count, &block[0], &block[count]);
  return end;
}

std::optional<Header> find_header(const Stream& stream, size_t from, size_t to) {
  for (size_t at = from; at < to; ++at) {
    if (stream.frames[at] != 0xFF) continue;
    if (const auto header = read_header(stream, at)) return header;
  }
  return {};
}

// The offset of a frame that starts at `sample` or before it. Seek tables are optional, so it bisects.
size_t seek(const Stream& stream, int64_t sample, std::vector<int32_t>& block) {
  std::vector<Header> before;
  for (size_t low = 1, high = sample ? stream.frames.size() : 0; low < high;) {
    const size_t middle = low + (high - low) / 2;
    if (const auto header = find_header(stream, middle, high); header && header->first <= sample) {
      before.push_back(*header);
      if (sample < header->first + header->count) break;
      low = header->body;
    } else {
      high = middle;
    }
  }
  // Samples may look like a header by chance, but not like a whole frame.
  while (!before.empty() && !read_frame(stream, before.back(), block)) before.pop_back();
  return before.empty() ? 0 : before.back().offset;
}

Progress decode_range(const Stream& stream, int64_t first, int64_t count, int32_t* out) {
  std::vector<int32_t> block;
  Progress progress = {0, seek(stream, first, block)};
  const unsigned to_top = 32 - stream.bits;
  for (std::optional<int64_t> expected; progress.written < count;) {
    const auto header = read_header(stream, progress.offset);
    if (!header || (expected ? header->first != *expected : header->first > first)) break;
    const auto end = read_frame(stream, *header, block);
    if (!end) break;
    const int64_t skipped = first + progress.written - header->first;
    const int64_t taken = std::min(header->count - skipped, count - progress.written);
    for (int64_t channel = 0; taken > 0 && channel < stream.channels; ++channel) {
      const int32_t* from = &block[channel * header->count + skipped];
      int32_t* to = out + channel * count + progress.written;
      for (int64_t i = 0; i < taken; ++i) to[i] = from[i] << to_top;
    }
    progress = {progress.written + std::max<int64_t>(taken, 0), *end};
    expected = header->first + header->count;
  }
  return progress;
}

}  // namespace

Progress decode(const Stream& stream, int64_t first, int64_t count, int32_t* out) {
  return vectorised([&] { return decode_range(stream, first, count, out); });
}

}  // namespace spdl_nodes::audio::flac
