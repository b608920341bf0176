// WAV: RIFF, big-endian RIFX, and RF64 or BW64.
#pragma once

#include "bytes.h"

namespace spdl_nodes::formats::wav {

enum class Encoding { kPcm, kFloat, kALaw, kMuLaw };

struct Wav {
  Encoding encoding;
  bool big_endian;
  uint32_t sample_rate, channels;
  // The bits that count, which are the top ones of a sample's `width` bytes.
  uint32_t bits, width;
  // Whole frames only.
  Bytes samples;

  uint64_t frames() const { return samples.size() / (width * channels); }
  bool is_companded() const { return encoding == Encoding::kALaw || encoding == Encoding::kMuLaw; }
  // The bytes of a sample in an array. Unless that is `width`, the samples need `widen`.
  uint32_t array_width() const {
    return is_companded() ? 2 : width == 3 ? 4 : width > 4 ? 8 : width;
  }
};

Wav parse(Bytes bytes, bool allow_truncated);

// Writes signed samples of `array_width` bytes, in the machine's byte order.
void widen(const Wav& wav, char* output);

}  // namespace spdl_nodes::formats::wav
