// Turns samples that no array type holds into ones that one does.
#include <array>

#include "../simd_setting.h"
#include "wav.h"

#ifdef __x86_64__
#include <tmmintrin.h>
#endif

namespace spdl_nodes::formats::wav {
namespace {

// ITU-T G.711: a sign, three bits of exponent and four of mantissa.
constexpr int from_a_law(int byte) {
  const int code = byte ^ 0x55, exponent = code >> 4 & 7, step = (code & 15) * 16 + 8;
  const int magnitude = exponent ? (step + 256) << (exponent - 1) : step;
  return code & 128 ? magnitude : -magnitude;
}

constexpr int from_mu_law(int byte) {
  const int code = byte ^ 0xFF;
  const int magnitude = (((code & 15) * 8 + 132) << (code >> 4 & 7)) - 132;
  return code & 128 ? -magnitude : magnitude;
}

template <int (*kExpand)(int)>
void expand(Bytes samples, char* output) {
  static constexpr auto kTable = [] {
    std::array<int16_t, 256> table{};
    for (int byte = 0; byte < 256; ++byte) table[byte] = kExpand(byte);
    return table;
  }();
  for (const uint8_t byte : samples) {
    std::memcpy(output, &kTable[byte], 2);
    output += 2;
  }
}

#ifdef __x86_64__
// Four samples a step. Returns how many it has done.
[[gnu::target("ssse3")]] size_t widen_24_bits(Bytes samples, bool big_endian, char* output) {
  const __m128i order = big_endian
                            ? _mm_setr_epi8(-1, 2, 1, 0, -1, 5, 4, 3, -1, 8, 7, 6, -1, 11, 10, 9)
                            : _mm_setr_epi8(-1, 0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11);
  size_t done = 0;
  for (; 3 * done + 16 <= samples.size(); done += 4) {
    const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&samples[3 * done]));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(output + 4 * done),
                     _mm_shuffle_epi8(packed, order));
  }
  return done;
}
#endif

template <size_t kWidth, size_t kWide>
void move_to_top(const Wav& wav, char* output) {
  size_t i = 0;
#ifdef __x86_64__
  if (kWidth == 3 && simd_allowed() && __builtin_cpu_supports("ssse3")) {
    i = widen_24_bits(wav.samples, wav.big_endian, output);
  }
#endif
  for (; i < wav.samples.size() / kWidth; ++i) {
    uint64_t sample = 0;
    std::memcpy(&sample, &wav.samples[i * kWidth], kWidth);
    sample = wav.big_endian ? __builtin_bswap64(sample) >> 8 * (8 - kWide)
                            : sample << 8 * (kWide - kWidth);
    std::memcpy(output + i * kWide, &sample, kWide);
  }
}

}  // namespace

void widen(const Wav& wav, char* output) {
  if (wav.encoding == Encoding::kALaw) return expand<from_a_law>(wav.samples, output);
  if (wav.encoding == Encoding::kMuLaw) return expand<from_mu_law>(wav.samples, output);
  if (wav.width == 3) move_to_top<3, 4>(wav, output);
  if (wav.width == 5) move_to_top<5, 8>(wav, output);
  if (wav.width == 6) move_to_top<6, 8>(wav, output);
  if (wav.width == 7) move_to_top<7, 8>(wav, output);
}

}  // namespace spdl_nodes::formats::wav
