#include "kernels.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "../simd_setting.h"

namespace spdl_nodes::image {
namespace {

// These loops have fixed lengths and 16-bit products, so that compilers vectorise them anywhere.

template <int kBytes>
void weigh_block(const uint8_t* first_row, ptrdiff_t stride, const Window& window, uint8_t* out) {
  int32_t sums[kBytes];
  std::fill_n(sums, kBytes, 1 << (kWeightBits - 1));
  for (int k = 0; k < window.count; ++k) {
    const uint8_t* row = first_row + k * stride;
    const int16_t high = window.weights[k / 2].high[k % 2], low = window.weights[k / 2].low[k % 2];
    for (int i = 0; i < kBytes; ++i) {
      const int16_t value = row[i];
      sums[i] += ((value * high) << kLowBits) + value * low;
    }
  }
  for (int i = 0; i < kBytes; ++i) {
    out[i] = std::clamp<int16_t>(int16_t(sums[i] >> kWeightBits), 0, 255);
  }
}

void weigh_rows(View in, const Window* windows, View out) {
  constexpr int kBlock = 32;
  for (int y = 0; y < out.height; ++y) {
    const uint8_t* first_row = in.row(windows[y].first);
    int x = 0;
    for (; x + kBlock <= out.row_bytes(); x += kBlock) {
      weigh_block<kBlock>(first_row + x, in.stride, windows[y], out.row(y) + x);
    }
    for (; x < out.row_bytes(); ++x) {
      weigh_block<1>(first_row + x, in.stride, windows[y], out.row(y) + x);
    }
  }
}

constexpr int kTileColumns = 16;
constexpr int kTileBytes = kTileColumns * kStripRows;

// A perfect shuffle rotates the bits of each byte's index. One for each bit of the row number
// therefore transposes the tile.
template <int kShuffles>
void transpose(const uint8_t* __restrict in, uint8_t* __restrict out) {
  uint8_t next[kTileBytes];
  uint8_t* shuffled = kShuffles == 1 ? out : next;
  for (int i = 0; i < kTileBytes / 2; ++i) {
    shuffled[2 * i] = in[i];
    shuffled[2 * i + 1] = in[kTileBytes / 2 + i];
  }
  if constexpr (kShuffles > 1) transpose<kShuffles - 1>(next, out);
}

void rows_to_strip(View rows, uint8_t* strip) {
  const auto row = [&](int y) { return rows.row(std::min(y, rows.height - 1)); };
  int x = 0;
  for (; x + kTileColumns <= rows.row_bytes(); x += kTileColumns) {
    uint8_t tile[kTileBytes];
    for (int y = 0; y < kStripRows; ++y) {
      std::memcpy(tile + y * kTileColumns, row(y) + x, kTileColumns);
    }
    transpose<std::countr_zero(unsigned{kStripRows})>(tile, strip + kStripRows * x);
  }
  for (; x < rows.row_bytes(); ++x) {
    for (int y = 0; y < kStripRows; ++y) strip[kStripRows * x + y] = row(y)[x];
  }
}

void strip_to_rows(const uint8_t* strip, View rows) {
  int x = 0;
  for (; x + kTileColumns <= rows.row_bytes(); x += kTileColumns) {
    uint8_t tile[kTileBytes];
    transpose<std::countr_zero(unsigned{kTileColumns})>(strip + kStripRows * x, tile);
    for (int y = 0; y < rows.height; ++y) {
      std::memcpy(rows.row(y) + x, tile + y * kTileColumns, kTileColumns);
    }
  }
  for (; x < rows.row_bytes(); ++x) {
    for (int y = 0; y < rows.height; ++y) rows.row(y)[x] = strip[kStripRows * x + y];
  }
}

const Kernels& choose_kernels() {
#ifdef __x86_64__
  if (simd_allowed() && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    return kAvx2Kernels;
  }
#endif
  return kPortableKernels;
}

}  // namespace

const Kernels kPortableKernels = {"portable", weigh_rows, rows_to_strip, strip_to_rows};

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

}  // namespace spdl_nodes::image
