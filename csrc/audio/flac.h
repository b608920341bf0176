// FLAC's frames (RFC 9639), for samples of up to 24 bits. Every frame's checksum is verified.
#pragma once

#include "bits.h"

namespace spdl_nodes::audio::flac {

constexpr unsigned kMaxBits = 24, kMaxChannels = 8;

struct Stream {
  // From the first frame on.
  Bytes frames;
  unsigned channels, bits;
  // The size of every block but the last, in a stream whose frames are numbered.
  unsigned block_size;
};

struct Progress {
  int64_t written;
  // Where decoding ended: after the last frame needed, or at one that is damaged or missing.
  size_t offset;
};

// Writes `count` samples from `first` on for each channel in turn, at the top of an int32.
Progress decode(const Stream& stream, int64_t first, int64_t count, int32_t* out);

}  // namespace spdl_nodes::audio::flac
