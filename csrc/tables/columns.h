// Loops over Arrow's fixed-width columns. Arrow's own branch on each null, and mispredict.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace spdl_nodes::tables {

// Which values are not null: one bit each, from bit `offset` on.
struct Bitmap {
  const uint8_t* bytes;
  size_t offset;

  unsigned operator[](size_t index) const {
    index += offset;
    return bytes[index / 8] >> index % 8 & 1;
  }
};

template <typename Word>
Word load(const uint8_t* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

template <typename Word>
void gather(const uint8_t* values, const uint64_t* order, size_t count, Word* out) {
  for (size_t i = 0; i < count; ++i) out[i] = load<Word>(values + order[i] * sizeof(Word));
}

inline void gather_bits(Bitmap bits, const uint64_t* order, size_t count, uint8_t* out) {
  for (size_t first = 0; first < count; first += 8) {
    unsigned byte = 0;
    const size_t width = std::min<size_t>(8, count - first);
    for (size_t i = 0; i < width; ++i) byte |= bits[order[first + i]] << i;
    out[first / 8] = static_cast<uint8_t>(byte);
  }
}

// Writes `fill` where a bit is not set. It costs a step for each null, and for each 64 values.
template <typename Word>
void fill_nulls(Bitmap valid, Word fill, size_t count, Word* values) {
  size_t i = 0;
  for (; i < count && (valid.offset + i) % 8; ++i) values[i] = valid[i] ? values[i] : fill;
  for (; i + 64 <= count; i += 64) {
    uint64_t nulls = ~load<uint64_t>(valid.bytes + (valid.offset + i) / 8);
    for (; nulls; nulls &= nulls - 1) values[i + __builtin_ctzll(nulls)] = fill;
  }
  for (; i < count; ++i) values[i] = valid[i] ? values[i] : fill;
}

// Calls `action` with a zero of the unsigned type of `width` bytes. False if there is none.
template <typename Action>
bool with_word(size_t width, Action action) {
  switch (width) {
    case 1: action(uint8_t{}); return true;
    case 2: action(uint16_t{}); return true;
    case 4: action(uint32_t{}); return true;
    case 8: action(uint64_t{}); return true;
    default: return false;
  }
}

}  // namespace spdl_nodes::tables
