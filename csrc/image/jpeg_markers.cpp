#include "jpeg_markers.h"

#include <cstring>
#include <string_view>

namespace spdl_nodes::image {
namespace {

using namespace std::string_view_literals;

// Each scan costs a pass over the whole image and may take a dozen bytes. Encoders write about ten.
constexpr int kMaxScans = 128;

constexpr int kFirstFrameType = 0xC0, kFirstRestart = 0xD0, kStartOfImage = 0xD8,
              kEndOfImage = 0xD9, kStartOfScan = 0xDA, kApp0 = 0xE0, kApp1 = 0xE1;

bool is_metadata(int marker, size_t length) {
  constexpr size_t kJfifLength = 16;
  if (marker == kApp0) return length < kJfifLength;
  // Three frame types, Huffman tables, a scan, quantisation tables and the restart interval.
  return "\xC0\xC1\xC2\xC4\xDA\xDB\xDD"sv.find(char(marker)) == std::string_view::npos;
}

int valid_orientation(int64_t value) { return value >= 1 && value <= 8 ? int(value) : 0; }

// Returns 0 if there is none.
int exif_orientation(std::string_view tiff) {
  constexpr auto kPrefix = "Exif\0\0"sv;
  constexpr uint32_t kOrientationTag = 0x0112, kLongType = 4;
  if (!tiff.starts_with(kPrefix)) return 0;
  while (tiff.starts_with(kPrefix)) tiff.remove_prefix(kPrefix.size());
  const bool little_endian = tiff.starts_with("II");
  const auto number = [&](uint64_t at, int bytes) {
    uint32_t value = 0;
    if (at + bytes > tiff.size()) return value;
    for (int i = 0; i < bytes; ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[at + (little_endian ? bytes - 1 - i : i)]);
    }
    return value;
  };
  const uint64_t directory = number(4, 4);
  uint64_t entry = directory + 2;
  for (uint32_t left = number(directory, 2); left && entry < tiff.size(); --left, entry += 12) {
    if (number(entry, 2) == kOrientationTag) {
      return valid_orientation(number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2));
    }
  }
  return 0;
}

// Returns 0 if there is none.
int xmp_orientation(std::string_view packet) {
  if (!packet.starts_with("http://ns.adobe.com/xap/1.0/")) return 0;
  for (const auto key : {"tiff:Orientation=\""sv, "tiff:Orientation>"sv}) {
    const size_t at = packet.find(key);
    if (at != packet.npos && at + key.size() < packet.size()) {
      return valid_orientation(packet[at + key.size()] - '0');
    }
  }
  return 0;
}

}  // namespace

JpegOutline outline_jpeg(Bytes file, bool allow_truncated) {
  int exif = 0, xmp = 0, scans = 0;
  JpegOutline result;
  const auto outline = [&](size_t end) {
    result.orientation = exif ? exif : xmp ? xmp : 1;
    result.end = end;
    return result;
  };

  size_t at = 2;
  while (at + 1 < file.size) {
    const void* found = std::memchr(file.data + at, 0xFF, file.size - 1 - at);
    if (!found) break;
    at = static_cast<const uint8_t*>(found) - file.data + 1;
    const int marker = file.data[at];
    if (marker == 0xFF) continue;  // Padding: the marker is still to come.
    ++at;
    if (marker == kEndOfImage) return outline(at);
    if (marker == kStartOfImage) break;  // Another file follows the cut.
    if (marker == 0 || (marker >= kFirstRestart && marker < kStartOfImage)) continue;
    if (scans > 0) ++result.later_markers;
    if (marker < kFirstFrameType) {
      result.has_metadata |= scans == 0;
      continue;
    }

    // Stepping over segments keeps a thumbnail's end marker from passing for the image's.
    if (at + 2 > file.size) break;
    const size_t length = file.data[at] << 8 | file.data[at + 1];
    if (at + length > file.size) break;
    if (scans == 0) {
      result.has_metadata |= is_metadata(marker, length);
      result.header_end = at + length;
    }
    if (marker == kStartOfScan && ++scans > kMaxScans) {
      throw FormatError("the JPEG has more than " + std::to_string(kMaxScans) +
                        " scans, which would take too long; save it again");
    }
    if (marker == kApp1 && scans == 0 && length > 2) {
      const std::string_view payload(reinterpret_cast<const char*>(file.data) + at + 2, length - 2);
      if (!exif) exif = exif_orientation(payload);
      if (!xmp) xmp = xmp_orientation(payload);
    }
    at += length;
  }
  if (scans == 0) throw FormatError("the JPEG is cut off before its pixels; replace or remove it");
  if (allow_truncated) return outline(file.size);
  throw FormatError(
      "the JPEG is cut off; replace it, or decode what is there with allow_truncated=True");
}

}  // namespace spdl_nodes::image
