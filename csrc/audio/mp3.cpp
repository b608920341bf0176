#include "mp3.h"

#include <algorithm>

#include "../libav.h"

namespace spdl_nodes::audio::mp3 {
namespace {

using libav::expect;

constexpr size_t kHeaderBytes = 4, kId3v1Bytes = 128;
constexpr int kPlanarFloat = 8;
// In kbit/s, for MPEG-2 and 2.5 and then for MPEG-1. A free rate, and the invalid one, are 0.
constexpr int kBitRates[2][16] = {
    {0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0},
    {0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0}};
constexpr int kSampleRates[4] = {44100, 48000, 32000, 0};

struct Header {
  size_t bytes;
  int rate, channels, samples;
};

Header header_of(Bytes frame) {
  expect(frame.size() >= kHeaderBytes && frame[0] == 0xFF && (frame[1] & 0xE6) == 0xE2);  // Layer 3.
  const int version = frame[1] >> 3 & 3, is_mpeg1 = version == 3;
  const int rate = kSampleRates[frame[2] >> 2 & 3] >> (is_mpeg1 ? 0 : version == 2 ? 1 : 2);
  const int bit_rate = 1000 * kBitRates[is_mpeg1][frame[2] >> 4], samples = 576 << is_mpeg1;
  expect(version != 1 && rate && bit_rate);
  const size_t bytes = samples / 8 * bit_rate / rate + (frame[2] >> 1 & 1);
  expect(bytes <= frame.size());
  return {bytes, rate, frame[3] >> 6 == 3 ? 1 : 2, samples};
}

void decode_or_decline(void* library, Bytes rest, int channels, int64_t count, float* out) {
  libav::Decoder decoder(library, "mp3float", {}, {{"log_level_offset", "64"}});  // Silent.
  const Header first = header_of(rest);
  rest = rest.subspan(first.bytes);
  for (int64_t done = 0; done < count; done += first.samples) {
    const Header header = header_of(rest);
    expect(header.rate == first.rate && header.channels == channels);
    decoder.send(rest.first(header.bytes), done, true);
    rest = rest.subspan(header.bytes);
    const libav::Frame* frame = decoder.receive();
    expect(frame && frame->format == kPlanarFloat && frame->nb_samples == first.samples &&
           first.samples <= count - done);
    for (int channel = 0; channel < channels; ++channel) {
      const auto* samples = reinterpret_cast<const float*>(frame->data[channel]);
      expect(samples);
      std::copy_n(samples, first.samples, out + channel * count + done);
    }
  }
  expect(rest.empty() || (rest.size() == kId3v1Bytes && std::memcmp(rest.data(), "TAG", 3) == 0));
}

}  // namespace

bool decode(void* library, Bytes frames, int channels, int64_t count, float* out) {
  try {
    decode_or_decline(library, frames, channels, count, out);
    return true;
  } catch (const libav::Declined&) {
    return false;
  }
}

}  // namespace spdl_nodes::audio::mp3
