#include "taps.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace spdl_nodes::image {
namespace {

constexpr double kPi = std::numbers::pi;

double sinc(double x) { return x == 0 ? 1 : std::sin(x * kPi) / (x * kPi); }

// Keys' cubic convolution with parameter `a`.
double cubic(double distance, double a) {
  if (distance >= 2) return 0;
  if (distance >= 1) return a * (((distance - 5) * distance + 8) * distance - 4);
  return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
}

double radius(Interpolation interpolation) {
  switch (interpolation) {
    case Interpolation::kBicubic: return 2;
    case Interpolation::kLanczos: return 3;
    case Interpolation::kBox: return 0.5;
    default: return 1;
  }
}

double response(Filter filter, double offset) {
  const double distance = std::abs(offset);
  switch (filter.interpolation) {
    case Interpolation::kBicubic:  // torch changes the parameter along with antialias.
      return cubic(distance, filter.antialias ? -0.5 : -0.75);
    case Interpolation::kLanczos:
      return distance < 3 ? sinc(distance) * sinc(distance / 3) : 0;
    case Interpolation::kBox:
      return offset > -0.5 && offset <= 0.5;
    case Interpolation::kHamming:
      if (distance == 0) return 1;
      return distance < 1 ? sinc(distance) * (0.54f + 0.46f * std::cos(distance * kPi)) : 0;
    default:
      return std::max(0.0, 1 - distance);
  }
}

int to_fixed(double weight, int bits) {
  return static_cast<int>(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5));
}

// Keeps `bits` fraction bits of the weight.
void set_weight(WeightPair* pairs, int index, double weight, int bits) {
  const int fixed = to_fixed(weight, bits) * (1 << (kWeightBits - bits));
  pairs[index / 2].high[index % 2] = static_cast<int16_t>(fixed >> kLowBits);
  pairs[index / 2].low[index % 2] = static_cast<int16_t>(fixed & ((1 << kLowBits) - 1));
}

void fill_nearest(const Axis& axis, int first, int count, Window* windows) {
  static constexpr WeightPair kOne = {{1 << (kWeightBits - kLowBits), 0}, {0, 0}};
  // Pillow adds the step up, and the rounding errors of that sum decide ties.
  const double step = double(axis.in_size) / axis.out_size;
  double position = step / 2;
  for (int i = -first; i < count; ++i, position += step) {
    if (i >= 0) windows[i] = {std::min(static_cast<int>(position), axis.in_size - 1), 1, &kOne};
  }
}

void fill_filtered(const Axis& axis, Filter filter, int first, int count, Window* windows,
                   Scratch& scratch) {
  const double step = double(axis.in_size) / axis.out_size;
  const double width = filter.antialias ? std::max(step, 1.0) : 1.0;
  const double reach = radius(filter.interpolation) * width;
  const double inverse_width = 1 / width;
  const int most_pairs = static_cast<int>(std::ceil(reach)) + 1;
  double* weights = scratch.take<double>(2 * most_pairs);
  WeightPair* pairs = scratch.take<WeightPair>(size_t(most_pairs) * count);

  const auto compute_weights = [&](int pixel) {
    const double center = (pixel + 0.5) * step;
    const int begin = static_cast<int>(std::floor(center - reach + 0.5));
    const int end = static_cast<int>(center + reach + 0.5);
    const int low = std::max(begin, 0), high = std::min(end, axis.in_size) - 1;
    const int first_cell = axis.cell(low), used = axis.cell(high) - first_cell + 1;
    std::fill_n(weights, used, 0.0);
    for (int x = begin; x < end; ++x) {
      // Outside the image Pillow drops the taps. Without antialiasing, torch repeats the edge.
      const int inside = std::clamp(x, low, high);
      if (x != inside && filter.antialias) continue;
      const double offset = (x - center + 0.5) * inverse_width;
      weights[axis.cell(inside) - first_cell] += response(filter, offset);
    }
    double total = 0;
    for (int k = 0; k < used; ++k) total += weights[k];
    for (int k = 0; k < used; ++k) weights[k] = total == 0 ? 0 : weights[k] / total;
    return Window{first_cell, used, nullptr};
  };

  int bits = kWeightBits;
  if (filter.arithmetic == Arithmetic::kTorch) {
    // As many bits as leave the largest weight of the whole axis within an int16.
    for (int pixel = 0; pixel < axis.out_size; ++pixel) {
      const int used = compute_weights(pixel).count;
      const double largest = *std::max_element(weights, weights + used);
      while (to_fixed(largest, bits) > INT16_MAX) --bits;
    }
  }
  for (int i = 0; i < count; ++i, pairs += most_pairs) {
    const Window window = compute_weights(first + i);
    for (int k = 0; k < window.count; ++k) set_weight(pairs, k, weights[k], bits);
    if (window.count % 2) set_weight(pairs, window.count, 0, bits);
    windows[i] = {window.first, window.count, pairs};
  }
}

}  // namespace

Taps make_taps(const Axis& axis, Filter filter, int first, int count, Scratch& scratch) {
  Window* windows = scratch.take<Window>(count);
  if (filter.interpolation == Interpolation::kNearest) {
    fill_nearest(axis, first, count, windows);
  } else {
    fill_filtered(axis, filter, first, count, windows, scratch);
  }
  const int input_first = windows[0].first;
  const int input_end = windows[count - 1].first + windows[count - 1].count;
  for (int i = 0; i < count; ++i) windows[i].first -= input_first;
  return {windows, count, input_first, input_end - input_first};
}

}  // namespace spdl_nodes::image
