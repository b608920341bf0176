#include "wav.h"

#include <optional>

namespace spdl_nodes::formats::wav {
namespace {

constexpr uint64_t kChunkHeader = 8;
constexpr uint64_t kFourGiB = uint64_t{1} << 32;

struct Numbers {
  bool big_endian;

  uint32_t u16(Bytes bytes, uint64_t at) const {
    const uint16_t value = little<uint16_t>(bytes, at);
    return big_endian ? __builtin_bswap16(value) : value;
  }
  uint32_t u32(Bytes bytes, uint64_t at) const {
    const uint32_t value = little<uint32_t>(bytes, at);
    return big_endian ? __builtin_bswap32(value) : value;
  }
};

bool starts_chunk(Bytes bytes, uint64_t at) {
  if (!holds(bytes, at, kChunkHeader)) return false;
  return std::all_of(&bytes[at], &bytes[at + 4], [](char c) { return c >= ' ' && c <= '~'; });
}

// An odd chunk is followed by a pad byte, which some writers leave out.
uint64_t after_chunk(Bytes bytes, uint64_t end, uint64_t size) {
  if (size % 2 == 0) return end;
  const bool unpadded =
      starts_chunk(bytes, end) &&
      (!starts_chunk(bytes, end + 1) || has_at(bytes, end, "data") || has_at(bytes, end, "fmt "));
  return unpadded ? end : end + 1;
}

bool is_only_chunks(Bytes bytes, Numbers numbers) {
  uint64_t at = 0;
  while (starts_chunk(bytes, at)) {
    const uint64_t size = numbers.u32(bytes, at + 4);
    if (!holds(bytes, at + kChunkHeader, size)) return false;
    at = after_chunk(bytes, at + kChunkHeader + size, size);
  }
  return at >= bytes.size();
}

// What programs that write to a pipe put for the size: about 2 GiB (sox, arecord, GStreamer,
// LAME), or the largest number (FFmpeg).
bool is_placeholder(uint64_t size) {
  constexpr uint64_t kSlack = 1 << 16;
  return (size >= kFourGiB / 2 - 2 * kSlack && size <= kFourGiB / 2) ||
         (size >= kFourGiB - kSlack && size < kFourGiB) || size >= INT64_MAX;
}

// The size of the samples, given the stated one and all that follows the chunk's header.
uint64_t data_size(uint64_t stated, Bytes rest, Numbers numbers, bool is_32_bit) {
  // A recorder that was stopped abruptly, or wrote to a pipe, leaves a 0.
  if (stated == 0 && !is_only_chunks(rest, numbers)) return rest.size();
  if (stated > rest.size()) return is_placeholder(stated) ? rest.size() : stated;
  if (!is_32_bit) return stated;
  // A long recording outgrows its placeholder, or wraps its size.
  if (is_placeholder(stated) && !is_only_chunks(rest.substr(stated), numbers)) return rest.size();
  return stated + (rest.size() - stated) / kFourGiB * kFourGiB;
}

void read_format(Bytes chunk, Numbers numbers, Wav& wav) {
  if (chunk.size() < 16) fail("The WAV file's format chunk is too short", kFetchAgain);
  uint32_t tag = numbers.u16(chunk, 0);
  wav.channels = numbers.u16(chunk, 2);
  wav.sample_rate = numbers.u32(chunk, 4);
  const uint32_t frame_bytes = numbers.u16(chunk, 12);
  wav.bits = numbers.u16(chunk, 14);
  wav.width = (wav.bits + 7) / 8;
  // A wrong frame size is common and is ignored, but for this way to say 24 bits in 4 bytes.
  if (wav.width == 3 && frame_bytes == 4 * wav.channels) wav.width = 4;
  if (tag == 0xFFFE) {
    if (chunk.size() < 40) fail("The WAV file's extensible format chunk is too short", kFetchAgain);
    const uint32_t valid_bits = numbers.u16(chunk, 18);
    if (valid_bits && valid_bits < wav.bits) wav.bits = valid_bits;
    // A standard or an ambisonic subtype starts with the plain tag.
    if (has_at(chunk, 32, {"\x80\0\0\xAA\0\x38\x9B\x71", 8}) ||
        has_at(chunk, 32, {"\x86\x44\xC8\xC1\xCA\0\0\0", 8})) {
      tag = numbers.u32(chunk, 24);
      if (numbers.big_endian && !(tag & 0xFFFF)) tag >>= 16;  // As sox writes it.
    }
  }
  if (tag != 1 && tag != 3 && tag != 6 && tag != 7) {
    fail("The WAV file has format tag ", tag,
         ", which is not PCM, float, A-law or mu-law; "
         "decode it with torchcodec.decoders.AudioDecoder");
  }
  wav.encoding = tag == 1   ? Encoding::kPcm
                 : tag == 3 ? Encoding::kFloat
                 : tag == 6 ? Encoding::kALaw
                            : Encoding::kMuLaw;
  const bool known_width = tag == 1   ? wav.width >= 1 && wav.width <= 8
                           : tag == 3 ? wav.width == 4 || wav.width == 8
                                      : wav.width == 1;
  if (!known_width || !wav.channels || !wav.sample_rate) {
    fail("The WAV file's format is impossible: tag ", tag, ", ", wav.channels, " channels of ",
         wav.bits, " bits at ", wav.sample_rate, " Hz", kFetchAgain);
  }
}

// Music taggers put an ID3 tag in front.
uint64_t after_id3(Bytes bytes) {
  if (!bytes.starts_with("ID3") || bytes.size() < 10) return 0;
  uint64_t size = 0;
  for (const char byte : bytes.substr(6, 4)) size = size << 7 | (byte & 127);
  return size + (bytes[5] & 16 ? 20 : 10);
}

}  // namespace

Wav parse(Bytes bytes, bool allow_truncated) {
  const uint64_t start = after_id3(bytes);
  const Numbers numbers = {has_at(bytes, start, "RIFX")};
  const bool is_64_bit = has_at(bytes, start, "RF64") || has_at(bytes, start, "BW64");
  if (!(has_at(bytes, start, "RIFF") || numbers.big_endian || is_64_bit) ||
      !has_at(bytes, start + 8, "WAVE")) {
    fail("This is not a WAV file: it starts with ", quote(bytes.substr(0, 4)),
         "; decode other audio with torchcodec.decoders.AudioDecoder");
  }
  Wav wav = {};
  wav.big_endian = numbers.big_endian;
  std::optional<uint64_t> long_size;
  bool has_format = false, has_data = false;
  // The RIFF size is wrong too often to be of use.
  for (uint64_t at = start + 12; !has_format || !has_data;) {
    if (!holds(bytes, at, kChunkHeader)) {
      fail("The WAV file is damaged or cut off: it ends at offset ", bytes.size(), " with no ",
           has_format ? "data" : "format", " chunk", kFetchAgain);
    }
    const Bytes id = bytes.substr(at, 4), rest = bytes.substr(at + kChunkHeader);
    uint64_t size = numbers.u32(bytes, at + 4);
    if (id == "data") {
      const bool is_long = long_size && (size == kFourGiB - 1 || *long_size);
      size = data_size(is_long ? *long_size : size, rest, numbers, !is_long);
      if (size > rest.size() && !allow_truncated) {
        fail("The WAV file is cut off at offset ", bytes.size(), ", with ", rest.size(), " of its ",
             size, " bytes of samples; fetch it again, or pass allow_truncated=True");
      }
      wav.samples = rest.substr(0, size);
      has_data = true;
    } else if (id == "fmt " && size <= rest.size()) {
      read_format(rest.substr(0, size), numbers, wav);
      has_format = true;
    } else if (id == "ds64" && is_64_bit && size >= 16) {
      long_size = little<uint64_t>(rest, 8);
    }
    at = after_chunk(bytes, at + kChunkHeader + std::min<uint64_t>(size, rest.size()), size);
  }
  wav.samples.remove_suffix(wav.samples.size() % (wav.width * wav.channels));
  return wav;
}

}  // namespace spdl_nodes::formats::wav
