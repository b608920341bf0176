// NV12 to RGB, with a crop and a resize. The GPU and the CPU run this body over the same grid.
#pragma once

#include <math.h>
#include <stdint.h>

#include "../yuv_matrix.h"

namespace spdl_nodes::nv12 {

constexpr int kBlockWidth = 32, kBlockHeight = 8, kBlockThreads = kBlockWidth * kBlockHeight;
// Without a resize a thread makes this many pixels, which fill whole 32-bit words.
constexpr int kRun = 4;

// Strides are in bytes. The output's may be negative, which turns, flips and swaps channels.
struct Job {
  const uint8_t *luma, *chroma;
  int64_t frame_stride, pitch;
  int bits;  // Above 8, a sample is the top of a 16-bit word.
  int luma_rows;
  int top, left, crop_height, crop_width;
  uint8_t* out;
  int64_t out_frame, out_channel, out_row, out_column;
  int frames, height, width;
  YuvToRgb color;
};

SPDL_NODES_ANYWHERE bool resizes(const Job& job) {
  return job.height != job.crop_height || job.width != job.crop_width;
}

SPDL_NODES_ANYWHERE int blocks_across(const Job& job) {
  const int pixels = kBlockWidth * (resizes(job) ? 1 : kRun);
  return (job.width + pixels - 1) / pixels;
}

SPDL_NODES_ANYWHERE int blocks_down(const Job& job) {
  return (job.height + kBlockHeight - 1) / kBlockHeight;
}

// The grid has one dimension, because the others end at 65,535.
inline int64_t block_count(const Job& job) {
  return int64_t{job.frames} * blocks_down(job) * blocks_across(job);
}

// Y, Cb and Cr, or R, G and B.
struct Color {
  float a, b, c;

  SPDL_NODES_ANYWHERE void add(float weight, Color other) {
    *this = {a + weight * other.a, b + weight * other.b, c + weight * other.c};
  }
};

SPDL_NODES_ANYWHERE float clamped(float level) {
  const float above = level > 0 ? level : 0;
  return above < 255 ? above : 255;
}

SPDL_NODES_ANYWHERE Color to_rgb(const YuvToRgb& k, Color yuv) {
  const float y = k.luma * (yuv.a - k.black), u = yuv.b - k.neutral, v = yuv.c - k.neutral;
  return {clamped(y + k.red_v * v), clamped(y + k.green_u * u + k.green_v * v),
          clamped(y + k.blue_u * u)};
}

// Red is the lowest byte.
SPDL_NODES_ANYWHERE uint32_t packed(Color rgb) {
  return uint32_t(int(rgb.a + 0.5f) | int(rgb.b + 0.5f) << 8 | int(rgb.c + 0.5f) << 16);
}

template <typename Sample>
struct Row {
  const Sample *luma, *behind, *own, *next, *beyond;
  int bits;

  SPDL_NODES_ANYWHERE Row(const Job& job, int frame, int y) : bits(job.bits) {
    const int64_t start = frame * job.frame_stride;
    const auto pairs = [&](int steps) {
      const int row = chroma_row(y, steps, (job.luma_rows + 1) / 2);
      return reinterpret_cast<const Sample*>(job.chroma + start + row * job.pitch);
    };
    luma = reinterpret_cast<const Sample*>(job.luma + start + y * job.pitch);
    behind = pairs(-1), own = pairs(0), next = pairs(1), beyond = pairs(2);
  }

  SPDL_NODES_ANYWHERE float chroma(int x) const {
    if (sizeof(Sample) == 1) return float(own[x]);
    const int shift = 16 - bits;
    const int level = blend_chroma(behind[x] >> shift, own[x] >> shift, next[x] >> shift,
                                   beyond[x] >> shift, bits);
    return float(level << shift);
  }

  SPDL_NODES_ANYWHERE Color operator[](int x) const {
    return {float(luma[x]), chroma(x & ~1), chroma(x | 1)};
  }
};

// The inputs of one output along an axis: a triangle that widens as the picture shrinks.
struct Taps {
  int first, last;
  float center, slope;

  SPDL_NODES_ANYWHERE Taps(int index, int inputs, int outputs) {
    const float scale = float(inputs) / float(outputs), reach = scale > 1 ? scale : 1;
    center = scale * (float(index) + 0.5f) - 0.5f;
    slope = 1 / reach;
    first = int(center - reach + 1);
    last = int(center + reach);
    if (first < 0) first = 0;
    if (last >= inputs) last = inputs - 1;
  }

  SPDL_NODES_ANYWHERE float weight(int index) const {
    return 1 - fabsf(float(index) - center) * slope;
  }
};

// Returns RGB. As in csrc/image/picture.cpp, bytes are resized and then converted, and deeper
// samples the other way round. The order matters only where a colour is clamped.
template <typename Sample>
SPDL_NODES_ANYWHERE Color resample(const Job& job, int frame, int y, int x) {
  constexpr bool kConvertsFirst = sizeof(Sample) > 1;
  const Taps down(y, job.crop_height, job.height), across(x, job.crop_width, job.width);
  Color sum{};
  float total = 0;
  for (int row = down.first; row <= down.last; ++row) {
    const Row<Sample> samples(job, frame, job.top + row);
    Color line{};
    float line_total = 0;
    for (int column = across.first; column <= across.last; ++column) {
      const Color sample = samples[job.left + column];
      line.add(across.weight(column), kConvertsFirst ? to_rgb(job.color, sample) : sample);
      line_total += across.weight(column);
    }
    sum.add(down.weight(row), line);
    total += down.weight(row) * line_total;
  }
  const Color mean{sum.a / total, sum.b / total, sum.c / total};
  if (kConvertsFirst) return {clamped(mean.a), clamped(mean.b), clamped(mean.c)};
  return to_rgb(job.color, mean);
}

SPDL_NODES_ANYWHERE void store_pixel(const Job& job, uint8_t* out, uint32_t rgb) {
  for (int channel = 0; channel < 3; ++channel) {
    out[channel * job.out_channel] = uint8_t(rgb >> 8 * channel);
  }
}

// Three stores rather than twelve, where the layout and the alignment allow.
SPDL_NODES_ANYWHERE void store_run(const Job& job, uint8_t* out, const uint32_t (&rgb)[kRun]) {
  const bool aligned = reinterpret_cast<uintptr_t>(out) % 4 == 0;
  if (aligned && job.out_column == 3 && job.out_channel == 1) {
    uint32_t* words = reinterpret_cast<uint32_t*>(out);
    for (int i = 0; i < 3; ++i) words[i] = rgb[i] >> 8 * i | rgb[i + 1] << (24 - 8 * i);
  } else if (aligned && job.out_column == 1 && job.out_channel % 4 == 0) {
    for (int channel = 0; channel < 3; ++channel) {
      uint32_t word = 0;
      for (int i = 0; i < kRun; ++i) word |= (rgb[i] >> 8 * channel & 0xff) << 8 * i;
      *reinterpret_cast<uint32_t*>(out + channel * job.out_channel) = word;
    }
  } else {
    for (int i = 0; i < kRun; ++i) store_pixel(job, out + i * job.out_column, rgb[i]);
  }
}

template <typename Sample, bool kResizes>
SPDL_NODES_ANYWHERE void run_thread(const Job& job, int block, int thread) {
  const int across = blocks_across(job), down = blocks_down(job);
  const int frame = block / across / down;
  const int y = block / across % down * kBlockHeight + thread / kBlockWidth;
  const int x = (block % across * kBlockWidth + thread % kBlockWidth) * (kResizes ? 1 : kRun);
  if (y >= job.height || x >= job.width) return;
  uint8_t* out = job.out + frame * job.out_frame + y * job.out_row + x * job.out_column;
  if constexpr (kResizes) {
    store_pixel(job, out, packed(resample<Sample>(job, frame, y, x)));
  } else {
    const Row<Sample> samples(job, frame, job.top + y);
    const int left = job.left + x;
    if (x + kRun <= job.width) {
      uint32_t rgb[kRun];
      for (int i = 0; i < kRun; ++i) rgb[i] = packed(to_rgb(job.color, samples[left + i]));
      store_run(job, out, rgb);
    } else {
      for (int i = 0; x + i < job.width; ++i) {
        store_pixel(job, out + i * job.out_column, packed(to_rgb(job.color, samples[left + i])));
      }
    }
  }
}

// Calls `Launcher::run<Sample, kResizes>(job, arguments...)` for the job's kind.
template <typename Launcher, typename... Arguments>
void dispatch(const Job& job, Arguments... arguments) {
  const bool wide = job.bits > 8;
  if (wide && resizes(job)) return Launcher::template run<uint16_t, true>(job, arguments...);
  if (wide) return Launcher::template run<uint16_t, false>(job, arguments...);
  if (resizes(job)) return Launcher::template run<uint8_t, true>(job, arguments...);
  Launcher::template run<uint8_t, false>(job, arguments...);
}

}  // namespace spdl_nodes::nv12
