// The XXH64 hash, by its specification. Trained embeddings depend on every bit that it gives.
#pragma once

#include <cstddef>
#include <cstdint>

#include "columns.h"

namespace spdl_nodes::tables {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

namespace xxh {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F,
                   kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63,
                   kPrime5 = 0x27D4EB2F165667C5;

inline uint64_t rotated(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

inline uint64_t mixed(uint64_t lane, uint64_t input) {
  return rotated(lane + input * kPrime2, 31) * kPrime1;
}

// For inputs of 32 bytes or more. Moves `at` past the whole stripes.
inline uint64_t stripes(const uint8_t*& at, const uint8_t* end, uint64_t seed) {
  uint64_t lanes[] = {seed + kPrime1 + kPrime2, seed + kPrime2, seed, seed - kPrime1};
  for (; end - at >= 32; at += 32) {
    for (int i = 0; i < 4; ++i) lanes[i] = mixed(lanes[i], load<uint64_t>(at + 8 * i));
  }
  uint64_t hash = rotated(lanes[0], 1) + rotated(lanes[1], 7) + rotated(lanes[2], 12) +
                  rotated(lanes[3], 18);
  for (const uint64_t lane : lanes) hash = (hash ^ mixed(0, lane)) * kPrime1 + kPrime4;
  return hash;
}

}  // namespace xxh

[[gnu::always_inline]] inline uint64_t xxh64(const uint8_t* at, size_t size, uint64_t seed) {
  using namespace xxh;
  const uint8_t* const end = at + size;
  uint64_t hash = (size >= 32 ? stripes(at, end, seed) : seed + kPrime5) + size;
  for (; end - at >= 8; at += 8) {
    hash = rotated(hash ^ mixed(0, load<uint64_t>(at)), 27) * kPrime1 + kPrime4;
  }
  if (end - at >= 4) {
    hash = rotated(hash ^ load<uint32_t>(at) * kPrime1, 23) * kPrime2 + kPrime3;
    at += 4;
  }
  for (; at < end; ++at) hash = rotated(hash ^ *at * kPrime5, 11) * kPrime1;
  hash = (hash ^ hash >> 33) * kPrime2;
  hash = (hash ^ hash >> 29) * kPrime3;
  return hash ^ hash >> 32;
}

}  // namespace spdl_nodes::tables
