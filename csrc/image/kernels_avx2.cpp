#ifdef __x86_64__

#include <immintrin.h>

#include <algorithm>
#include <cstring>

#include "kernels.h"

// Per function rather than per file: inline functions from headers must stay free of AVX2.
#define AVX2 __attribute__((target("avx2")))
#define AVX2_INLINE __attribute__((target("avx2"), always_inline)) inline

namespace spdl_nodes::image {
namespace {

constexpr int kVectorBytes = 32;
constexpr int kTileBytes = 16;

AVX2_INLINE __m256i load(const uint8_t* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

AVX2_INLINE void store(uint8_t* at, __m256i bytes) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(at), bytes);
}

AVX2_INLINE __m256i broadcast(const int16_t (&pair)[2]) {
  int32_t both;
  std::memcpy(&both, pair, sizeof both);
  return _mm256_set1_epi32(both);
}

// The weighted sums of 32 columns of bytes, with the weights' high and low parts kept apart.
struct Sums {
  __m256i high[4];
  __m256i low[4];

  AVX2_INLINE Sums() {
    for (int i = 0; i < 4; ++i) {
      high[i] = _mm256_setzero_si256();
      low[i] = _mm256_set1_epi32(1 << (kWeightBits - 1));
    }
  }

  AVX2_INLINE void add(__m256i upper_row, __m256i lower_row, const WeightPair& weights) {
    const __m256i zero = _mm256_setzero_si256();
    const __m256i left = _mm256_unpacklo_epi8(upper_row, lower_row);
    const __m256i right = _mm256_unpackhi_epi8(upper_row, lower_row);
    const __m256i pairs[4] = {_mm256_unpacklo_epi8(left, zero), _mm256_unpackhi_epi8(left, zero),
                              _mm256_unpacklo_epi8(right, zero), _mm256_unpackhi_epi8(right, zero)};
    const __m256i high_weights = broadcast(weights.high), low_weights = broadcast(weights.low);
    for (int i = 0; i < 4; ++i) {
      high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(pairs[i], high_weights));
      low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(pairs[i], low_weights));
    }
  }

  AVX2_INLINE __m256i bytes() const {
    __m256i whole[4];
    for (int i = 0; i < 4; ++i) {
      const __m256i sum = _mm256_add_epi32(_mm256_slli_epi32(high[i], kLowBits), low[i]);
      whole[i] = _mm256_srai_epi32(sum, kWeightBits);
    }
    return _mm256_packus_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                               _mm256_packs_epi32(whole[2], whole[3]));
  }
};

// kPairs is the number of weight pairs, or 0 if it is only known at run time.
template <int kPairs>
AVX2_INLINE void weigh_row(View in, Window window, uint8_t* out, int bytes) {
  const int last_pair = (kPairs ? kPairs : (window.count + 1) / 2) - 1;
  // An odd window's padding weighs the last row again rather than one past it.
  const ptrdiff_t last_step = window.count % 2 ? 0 : in.stride;
  const uint8_t* first_row = in.row(window.first);
  for (int next = 0; next < bytes; next += kVectorBytes) {
    const int x = std::min(next, bytes - kVectorBytes);  // The last vector overlaps.
    const uint8_t* row = first_row + x;
    Sums sums;
    for (int k = 0; k < last_pair; ++k, row += 2 * in.stride) {
      sums.add(load(row), load(row + in.stride), window.weights[k]);
    }
    sums.add(load(row), load(row + last_step), window.weights[last_pair]);
    store(out + x, sums.bytes());
  }
}

AVX2 void weigh_rows(View in, const Window* windows, View out) {
  const int bytes = out.row_bytes();
  if (bytes < kVectorBytes) return kPortableKernels.weigh_rows(in, windows, out);
  for (int y = 0; y < out.height; ++y) {
    const Window window = windows[y];
    if (window.count <= 2) {
      weigh_row<1>(in, window, out.row(y), bytes);
    } else if (window.count <= 4) {
      weigh_row<2>(in, window, out.row(y), bytes);
    } else {
      weigh_row<0>(in, window, out.row(y), bytes);
    }
  }
}

// Transposes the 16x16 bytes in each half of the vectors: four perfect shuffles do that.
AVX2_INLINE void transpose_halves(__m256i (&tile)[kTileBytes]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m256i shuffled[kTileBytes];
    for (int i = 0; i < 8; ++i) {
      shuffled[2 * i] = _mm256_unpacklo_epi8(tile[i], tile[i + 8]);
      shuffled[2 * i + 1] = _mm256_unpackhi_epi8(tile[i], tile[i + 8]);
    }
    for (int i = 0; i < kTileBytes; ++i) tile[i] = shuffled[i];
  }
}

// The rows that a short strip lacks repeat its last one, so writing them back is harmless.
struct StripRows {
  uint8_t* starts[kStripRows];

  explicit StripRows(View rows) {
    for (int y = 0; y < kStripRows; ++y) starts[y] = rows.row(std::min(y, rows.height - 1));
  }
  __m128i* at(int y, int x) const { return reinterpret_cast<__m128i*>(starts[y] + x); }
};

AVX2 void rows_to_strip(View view, uint8_t* strip) {
  const int bytes = view.row_bytes();
  if (bytes < kTileBytes) return kPortableKernels.rows_to_strip(view, strip);
  const StripRows rows(view);
  for (int next = 0; next < bytes; next += kTileBytes) {
    const int x = std::min(next, bytes - kTileBytes);
    __m256i tile[kTileBytes];
    for (int i = 0; i < kTileBytes; ++i) {
      tile[i] = _mm256_loadu2_m128i(rows.at(kTileBytes + i, x), rows.at(i, x));
    }
    transpose_halves(tile);
    for (int i = 0; i < kTileBytes; ++i) store(strip + kStripRows * (x + i), tile[i]);
  }
}

AVX2 void strip_to_rows(const uint8_t* strip, View view) {
  const int bytes = view.row_bytes();
  if (bytes < kTileBytes) return kPortableKernels.strip_to_rows(strip, view);
  const StripRows rows(view);
  for (int next = 0; next < bytes; next += kTileBytes) {
    const int x = std::min(next, bytes - kTileBytes);
    __m256i tile[kTileBytes];
    for (int i = 0; i < kTileBytes; ++i) tile[i] = load(strip + kStripRows * (x + i));
    transpose_halves(tile);
    for (int i = 0; i < kTileBytes; ++i) {
      _mm256_storeu2_m128i(rows.at(kTileBytes + i, x), rows.at(i, x), tile[i]);
    }
  }
}

}  // namespace

const Kernels kAvx2Kernels = {"avx2", weigh_rows, rows_to_strip, strip_to_rows};

}  // namespace spdl_nodes::image

#endif
