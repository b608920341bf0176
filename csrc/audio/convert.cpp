#include "convert.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "simd.h"

namespace spdl_nodes::audio {
namespace {

// Source frames that are mixed at a time. They stay in the cache until they are filtered.
constexpr int64_t kBlock = 4096;
constexpr int kTogether = 4;

// A kStep of 0 stands for any stride. The usual ones are constants, so that they vectorise.
template <typename T, int kStep>
void add_scaled(const char* in, ptrdiff_t stride, float gain, int64_t count, float* out) {
  if (kStep) stride = kStep * sizeof(T);
  for (int64_t i = 0; i < count; ++i) {
    T sample;
    std::memcpy(&sample, in + i * stride, sizeof sample);
    out[i] += gain * float(sample);
  }
}

template <typename T>
void add_channel(const char* in, ptrdiff_t stride, float gain, int64_t count, float* out) {
  if (stride == sizeof(T)) return add_scaled<T, 1>(in, stride, gain, count, out);
  if (stride == 2 * sizeof(T)) return add_scaled<T, 2>(in, stride, gain, count, out);
  add_scaled<T, 0>(in, stride, gain, count, out);
}

void mix(const Source& source, const float* gains, int64_t first, int64_t count, float* out) {
  std::fill_n(out, count, 0.f);
  const int64_t from = std::max(first, source.first);
  const int64_t held = std::min(first + count, source.first + source.count) - from;
  if (held <= 0) return;
  out += from - first;
  const ptrdiff_t stride = source.frame_stride;
  for (int64_t channel = 0; channel < source.channels; ++channel) {
    const float gain = gains[channel];
    if (gain == 0) continue;
    const char* in = source.data + channel * source.channel_stride + (from - source.first) * stride;
    switch (source.type) {
      case Type::kInt16: add_channel<int16_t>(in, stride, gain * 0x1p-15f, held, out); break;
      case Type::kInt32: add_channel<int32_t>(in, stride, gain * 0x1p-31f, held, out); break;
      case Type::kFloat: add_channel<float>(in, stride, gain, held, out); break;
    }
  }
}

using Lanes = float __attribute__((vector_size(kTapsMultiple * sizeof(float))));

void add_product(const float* left, const float* right, Lanes& sum) {
  Lanes a, b;
  std::memcpy(&a, left, sizeof a);
  std::memcpy(&b, right, sizeof b);
  sum += a * b;
}

float total(const Lanes& lanes) {
  using Half = float __attribute__((vector_size(sizeof(Lanes) / 2)));
  Half low, high;
  std::memcpy(&low, &lanes, sizeof low);
  std::memcpy(&high, reinterpret_cast<const char*>(&lanes) + sizeof low, sizeof high);
  low += high;
  return (low[0] + low[2]) + (low[1] + low[3]);
}

// Writes kCount outputs that lie `up` apart. They share their weights, which outgrow the cache.
template <int kCount>
void weigh(const float* frames, const float* weights, const Filter& filter, float* out) {
  Lanes even[kCount] = {}, odd[kCount] = {};
  const auto add = [&](int64_t at, Lanes* sums) {
#pragma GCC unroll 4
    for (int k = 0; k < kCount; ++k) add_product(frames + k * filter.down + at, weights + at, sums[k]);
  };
  int64_t i = 0;
  for (; i + 2 * kTapsMultiple <= filter.taps; i += 2 * kTapsMultiple) {
    add(i, even);
    add(i + kTapsMultiple, odd);
  }
  if (i < filter.taps) add(i, even);
#pragma GCC unroll 4
  for (int k = 0; k < kCount; ++k) out[k * filter.up] = total(even[k] + odd[k]);
}

// Writes `count` outputs, each with its kCount - 1 later ones. `part` is the first's place between
// two frames, in units of 1 / up.
template <int kCount>
void weigh_all(const float* frames, int64_t part, const Filter filter, int64_t count, float* out) {
  const auto [weights, taps, phases, up, down] = filter;
  const int64_t whole_step = down / up, part_step = down % up;
  const double phases_a_part = double(phases) / double(up);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t phase = phases == up ? part : int64_t(double(part) * phases_a_part + 0.5);
    weigh<kCount>(frames, weights + phase * taps, filter, out + i);
    part += part_step;
    const bool carries = part >= up;
    part -= carries * up;
    frames += whole_step + carries;
  }
}

void resample(const Source& source, const float* gains, const Filter& filter, int64_t first,
              int64_t count, float* out) {
  const int64_t taps = filter.taps, up = filter.up, down = filter.down, group = kTogether * up;
  int64_t most = std::max<int64_t>(1, kBlock * up / down);
  if (most > group) most -= most % group;
  std::vector<float> mixed(most * down / up + taps + 1);
  for (int64_t done = 0; done < count; done += most) {
    const int64_t outputs = std::min(most, count - done), start = (first + done) * down;
    const int64_t span = (start + (outputs - 1) * down) / up - start / up + taps;
    mix(source, gains, start / up - taps / 2 + 1, span, mixed.data());
    const float* frames = mixed.data();
    const int64_t part = start % up;
    int64_t i = 0;
    for (; i + group <= outputs; i += group, frames += kTogether * down) {
      weigh_all<kTogether>(frames, part, filter, up, out + done + i);
    }
    weigh_all<1>(frames, part, filter, outputs - i, out + done + i);
  }
}

}  // namespace

void convert(const Source& source, const float* gains, const Filter& filter, int64_t first,
             int64_t count, float* out) {
  vectorised([&] {
    if (filter.weights) return resample(source, gains, filter, first, count, out);
    for (int64_t done = 0; done < count; done += kBlock) {
      mix(source, gains, first + done, std::min(kBlock, count - done), out + done);
    }
  });
}

}  // namespace spdl_nodes::audio
