#include "blur.h"

#include <cmath>
#include <cstring>

#include "padding.h"
#include "simd.h"

namespace spdl_nodes::image {
namespace {

constexpr int kBlock = 32;
// Of the centre's weight. What is left out moves a sum by about a hundredth of a level at most.
constexpr double kNegligible = 2e-5;

// One side of a symmetric kernel, and the lines that it weighs: [-radius] to [radius].
struct Pass {
  int radius = 0;
  float* weights;
  const float** lines;

  Pass(int size, double sigma, Scratch& scratch) {
    const auto bell = [=](int distance) { return std::exp(-0.5 * std::pow(distance / sigma, 2)); };
    double total = 1;
    while (radius < size / 2 && bell(radius + 1) > kNegligible) total += 2 * bell(++radius);
    weights = scratch.take<float>(radius + 1);
    for (int k = 0; k <= radius; ++k) weights[k] = float(bell(k) / total);
    lines = scratch.take<const float*>(2 * radius + 1) + radius;
  }

  void weigh(int length, float* __restrict out) const {
    for (int x = 0; x < length; x += kBlock) {
      Floats sums[kBlock / kLanes], before, after;
      for (int i = 0; i < kBlock / kLanes; ++i) {
        std::memcpy(&before, lines[0] + x + i * kLanes, sizeof before);
        sums[i] = weights[0] * before;
      }
      for (int k = 1; k <= radius; ++k) {
        for (int i = 0; i < kBlock / kLanes; ++i) {
          std::memcpy(&before, lines[-k] + x + i * kLanes, sizeof before);
          std::memcpy(&after, lines[k] + x + i * kLanes, sizeof after);
          sums[i] += weights[k] * (before + after);
        }
      }
      for (int i = 0; i < kBlock / kLanes; ++i) {
        std::memcpy(out + x + i * kLanes, &sums[i], sizeof sums[i]);
      }
    }
  }

 private:
  static constexpr int kLanes = 8;
  using Floats = float __attribute__((vector_size(kLanes * sizeof(float))));
};

}  // namespace

void gaussian_blur(View in, View out, Size kernel, double sigma, Scratch& scratch) {
  const Pass across(kernel.width, sigma, scratch), down(kernel.height, sigma, scratch);
  const int length = ceil_div(in.row_bytes(), kBlock) * kBlock;
  const int margin = across.radius * in.channels;
  float* const line = scratch.take<float>(length + 2 * margin) + margin;
  std::fill_n(line, length + margin, 0.0f);
  for (int k = -across.radius; k <= across.radius; ++k) across.lines[k] = line + k * in.channels;
  // The latest rows, blurred across.
  const int ring_rows = std::min(2 * down.radius + 1, in.height);
  float* const ring = scratch.take<float>(size_t(ring_rows) * length);
  float* const sums = scratch.take<float>(length);

  vectorised([=] {
    const int bytes = in.row_bytes(), channels = in.channels;
    const auto ring_row = [&](int y) { return ring + size_t(y % ring_rows) * length; };
    const auto reflect = [&](int x) {
      const int inside = padded_index(x, in.width, PaddingMode::kReflect);
      for (int c = 0; c < channels; ++c) line[x * channels + c] = line[inside * channels + c];
    };
    for (int y = 0, next = 0; y < in.height; ++y) {
      for (; next <= std::min(y + down.radius, in.height - 1); ++next) {
        std::copy_n(in.row(next), bytes, line);
        for (int k = 1; k <= across.radius; ++k) reflect(-k), reflect(in.width - 1 + k);
        across.weigh(length, ring_row(next));
      }
      for (int k = -down.radius; k <= down.radius; ++k) {
        down.lines[k] = ring_row(padded_index(y + k, in.height, PaddingMode::kReflect));
      }
      down.weigh(length, sums);
      std::transform(sums, sums + bytes, out.row(y), [](float sum) { return int(sum + 0.5f); });
    }
  });
}

}  // namespace spdl_nodes::image
