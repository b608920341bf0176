#include "crc32c.h"

#include <array>

#include "../simd_setting.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define WITH_CRC_INSTRUCTION [[gnu::target("sse4.2")]]
#define CRC_WORD _mm_crc32_u64
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define WITH_CRC_INSTRUCTION
#define CRC_WORD __crc32cd
#endif

namespace spdl_nodes::formats {
namespace {

using Table = std::array<uint32_t, 256>;

// kTables[n][b] is the state after the byte b and n zero bytes.
constexpr auto kTables = [] {
  std::array<Table, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t state = byte;
    for (Table& table : tables) {
      for (int bit = 0; bit < 8; ++bit) state = state >> 1 ^ (state & 1 ? 0x82F63B78 : 0);
      table[byte] = state;
    }
  }
  return tables;
}();

uint64_t word(const char* bytes) { return little<uint64_t>({bytes, 8}, 0); }

uint32_t update(uint32_t state, Bytes bytes) {
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const uint64_t mixed = word(bytes.data()) ^ state;
    state = 0;
    for (int i = 0; i < 8; ++i) state ^= kTables[7 - i][uint8_t(mixed >> 8 * i)];
  }
  for (const uint8_t byte : bytes) state = state >> 8 ^ kTables[0][uint8_t(state ^ byte)];
  return state;
}

#ifdef CRC_WORD
// The instruction takes three cycles but can start every cycle, so three stripes run together.
constexpr size_t kStripe = 512;

// What a stripe of zeros does to each byte of a state.
const auto kAfterStripe = [] {
  static constexpr char kZeros[kStripe] = {};
  std::array<Table, 4> tables{};
  for (int place = 0; place < 4; ++place) {
    for (uint32_t byte = 1; byte < 256; ++byte) {
      const uint32_t low_bit = byte & -byte;
      tables[place][byte] = byte == low_bit
                                ? update(byte << 8 * place, {kZeros, kStripe})
                                : tables[place][low_bit] ^ tables[place][byte ^ low_bit];
    }
  }
  return tables;
}();

uint32_t after_stripe(uint32_t state) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result ^= kAfterStripe[i][uint8_t(state >> 8 * i)];
  return result;
}

WITH_CRC_INSTRUCTION uint32_t update_by_instruction(uint64_t state, Bytes bytes) {
  for (; bytes.size() >= 3 * kStripe; bytes.remove_prefix(3 * kStripe)) {
    uint64_t second = 0, third = 0;
    for (const char* at = bytes.data(); at < bytes.data() + kStripe; at += 8) {
      state = CRC_WORD(state, word(at));
      second = CRC_WORD(second, word(at + kStripe));
      third = CRC_WORD(third, word(at + 2 * kStripe));
    }
    state = after_stripe(after_stripe(state) ^ second) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) state = CRC_WORD(state, word(bytes.data()));
  return update(state, bytes);
}
#endif

}  // namespace

bool has_crc32c_instruction() {
#if defined(__x86_64__)
  return simd_allowed() && __builtin_cpu_supports("sse4.2");
#elif defined(CRC_WORD)
  return true;
#else
  return false;
#endif
}

uint32_t portable_crc32c(Bytes bytes) { return ~update(~0u, bytes); }

uint32_t crc32c(Bytes bytes) {
#ifdef CRC_WORD
  if (has_crc32c_instruction()) return ~update_by_instruction(~0u, bytes);
#endif
  return portable_crc32c(bytes);
}

}  // namespace spdl_nodes::formats
