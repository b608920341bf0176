#include "kernels.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace spdl_nodes::image {
namespace {

// Written in blocks of 16-bit products, so that the compiler vectorises it for any processor.
void weigh_rows(View in, const Window* windows, View out) {
  constexpr int kBlock = 256;
  for (int y = 0; y < out.height; ++y) {
    const Window& window = windows[y];
    for (int x = 0; x < out.row_bytes(); x += kBlock) {
      const int bytes = std::min(kBlock, out.row_bytes() - x);
      int32_t sums[kBlock];
      std::fill_n(sums, bytes, 1 << (kWeightBits - 1));
      for (int k = 0; k < window.count; ++k) {
        const int16_t high = window.weights[k / 2].high[k % 2];
        const int16_t low = window.weights[k / 2].low[k % 2];
        const uint8_t* row = in.row(window.first + k) + x;
        for (int i = 0; i < bytes; ++i) sums[i] += ((row[i] * high) << kLowBits) + row[i] * low;
      }
      uint8_t* row = out.row(y) + x;
      for (int i = 0; i < bytes; ++i) row[i] = std::clamp(sums[i] >> kWeightBits, 0, 255);
    }
  }
}

void rows_to_strip(View rows, uint8_t* strip) {
  for (int y = 0; y < kStripRows; ++y) {
    const uint8_t* row = rows.row(std::min(y, rows.height - 1));
    for (int x = 0; x < rows.row_bytes(); ++x) strip[kStripRows * x + y] = row[x];
  }
}

void strip_to_rows(const uint8_t* strip, View rows) {
  for (int y = 0; y < rows.height; ++y) {
    uint8_t* row = rows.row(y);
    for (int x = 0; x < rows.row_bytes(); ++x) row[x] = strip[kStripRows * x + y];
  }
}

const Kernels& choose_kernels() {
#ifdef __x86_64__
  const char* setting = std::getenv("SPDL_NODES_SIMD");
  const bool allowed = !setting || std::strcmp(setting, "0") != 0;
  if (allowed && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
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
