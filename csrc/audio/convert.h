// Sample type, channels and rate in one pass. An output sample depends on its place in the whole
// recording and on nothing else, so windows and chunks equal the slices of the whole, bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace spdl_nodes::audio {

enum class Type { kInt16, kInt32, kFloat };

// The frames [first, first + count) of a recording. All others count as silence.
struct Source {
  const char* data;  // It need not be aligned.
  Type type;
  int64_t channels, first, count;
  ptrdiff_t channel_stride, frame_stride;
};

// Output j lies at source frame j * down / up. Row p of `weights` is for an output p / phases of a
// frame after frame i, and starts at frame i - taps / 2 + 1. There are phases + 1 rows.
struct Filter {
  const float* weights;  // Null to keep the rate.
  int64_t taps, phases, up, down;
};
constexpr int64_t kTapsMultiple = 8;

// Writes the outputs [first, first + count) of one channel: the source's, weighted by `gains`.
void convert(const Source& source, const float* gains, const Filter& filter, int64_t first,
             int64_t count, float* out);

}  // namespace spdl_nodes::audio
