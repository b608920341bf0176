#include "zip.h"

#include <utility>

namespace spdl_nodes::formats::zip {
namespace {

constexpr uint64_t kEndBytes = 22, kLocatorBytes = 20, kEnd64Bytes = 56;
constexpr uint64_t kCentralBytes = 46, kLocalBytes = 30;
constexpr uint64_t kMaxLocalBytes = kLocalBytes + 2 * 65535;
constexpr uint64_t kSeeZip64 = 0xFFFFFFFF;

constexpr auto u16 = little<uint16_t>;
constexpr auto u32 = little<uint32_t>;
constexpr auto u64 = little<uint64_t>;

[[noreturn]] void fail_directory(uint64_t offset) {
  fail("The ZIP's directory is damaged at offset ", offset, kFetchAgain);
}

// The signature may also occur in the comment, or in a ZIP that is stored inside this one. So the
// record whose comment ends the file comes first, and then the last one that zeros follow.
uint64_t find_end_record(Bytes tail) {
  const uint64_t padding = tail.find_last_not_of('\0') + 1;
  uint64_t before_junk = Bytes::npos;
  for (uint64_t at = tail.size(); at && (at = tail.rfind("PK\5\6", at - 1)) != Bytes::npos;) {
    if (!holds(tail, at, kEndBytes)) continue;
    const uint64_t end = at + kEndBytes + u16(tail, at + 20);
    if (end >= padding && end <= tail.size()) return at;
    if (before_junk == Bytes::npos && end < padding) before_junk = at;
  }
  return before_junk;
}

uint32_t crc32(Bytes bytes) {
  uint32_t state = ~0u;
  for (const uint8_t byte : bytes) {
    state ^= byte;
    for (int bit = 0; bit < 8; ++bit) state = state >> 1 ^ (state & 1 ? 0xEDB88320 : 0);
  }
  return ~state;
}

struct Fields {
  Bytes name;
  uint64_t size, packed_size, start;
};

void read_extras(Bytes extras, uint64_t offset, Fields& fields) {
  bool saw_unicode_name = false;
  while (extras.size() >= 4) {
    const uint16_t id = u16(extras, 0), length = u16(extras, 2);
    if (!holds(extras, 4, length)) fail_directory(offset);
    Bytes body = extras.substr(4, length);
    extras.remove_prefix(4 + length);
    if (id == 1) {
      // zip64 holds only those numbers that did not fit.
      for (uint64_t* value : {&fields.size, &fields.packed_size, &fields.start}) {
        if (*value != kSeeZip64) continue;
        if (body.size() < 8 || (*value = u64(body, 0)) >> 60) fail_directory(offset);
        body.remove_prefix(8);
      }
    } else if (id == 0x7075 && length > 5 && !std::exchange(saw_unicode_name, true)) {
      // The name in UTF-8, unless the member has been renamed since.
      if (u32(body, 1) == crc32(fields.name)) fields.name = body.substr(5);
    }
  }
}

}  // namespace

Directory find_directory(Bytes tail, uint64_t file_size) {
  uint64_t at = find_end_record(tail);
  if (at == Bytes::npos) {
    fail("This is not a ZIP or NPZ archive, or it is cut off at offset ", file_size, kFetchAgain);
  }
  uint64_t disk = u16(tail, at + 4), count = u16(tail, at + 10);
  uint64_t size = u32(tail, at + 12), offset = u32(tail, at + 16);
  if (at >= kLocatorBytes + kEnd64Bytes && has_at(tail, at - kLocatorBytes, "PK\6\7") &&
      has_at(tail, at - kLocatorBytes - kEnd64Bytes, "PK\6\6")) {
    at -= kLocatorBytes + kEnd64Bytes;
    disk = u32(tail, at + 16);
    count = u64(tail, at + 32);
    size = u64(tail, at + 40);
    offset = u64(tail, at + 48);
  }
  if (disk) fail("The ZIP is one part of a split archive; join the parts with `zip -s 0`");
  const uint64_t end = file_size - tail.size() + at;
  if (size > end || offset > end - size || count > size / kCentralBytes) fail_directory(end);
  return {end - size, size, count, end - size - offset};
}

Index read_directory(Bytes bytes, const Directory& directory) {
  Index index;
  std::vector<int64_t> starts;
  for (uint64_t at = 0; at < bytes.size();) {
    const uint64_t offset = directory.offset + at;
    if (!holds(bytes, at, kCentralBytes) || !has_at(bytes, at, "PK\1\2")) fail_directory(offset);
    const Bytes header = bytes.substr(at);
    const uint64_t name_size = u16(header, 28), extras_size = u16(header, 30);
    at += kCentralBytes + name_size + extras_size + u16(header, 32);
    if (at > bytes.size()) fail_directory(offset);
    Fields fields = {header.substr(kCentralBytes, name_size), u32(header, 24), u32(header, 20),
                     u32(header, 42)};
    read_extras(header.substr(kCentralBytes + name_size, extras_size), offset, fields);
    const uint64_t start = fields.start + directory.shift;
    if (start > directory.offset) fail_directory(offset);
    starts.push_back(start);
    // Some Windows tools separate with backslashes.
    if (fields.name.ends_with('/') || (fields.name.ends_with('\\') && !fields.size)) continue;
    const bool from_unix = header[5] == 3 || header[5] == 19;
    const bool is_link = from_unix && (u16(header, 40) & 0xF000) == 0xA000;
    index.names.add(fields.name);
    index.entries.push_back({int64_t(start), 0, int64_t(fields.packed_size), int64_t(fields.size),
                             u32(header, 16), u16(header, 10),
                             u16(header, 8) | (is_link ? kSymbolicLink : 0)});
  }
  // Writers without zip64 let the count wrap, or stop at its maximum.
  if (directory.count != 0xFFFF && uint16_t(starts.size()) != uint16_t(directory.count)) {
    fail_directory(directory.offset);
  }
  starts.push_back(directory.offset);
  std::sort(starts.begin(), starts.end());
  if (const auto twice = std::adjacent_find(starts.begin(), starts.end()); twice != starts.end()) {
    fail("Two of the ZIP's members overlap at offset ", *twice, kFetchAgain);
  }
  for (Entry& entry : index.entries) {
    const int64_t next = *std::upper_bound(starts.begin(), starts.end(), entry.start);
    entry.end = std::min<int64_t>(next, entry.start + kMaxLocalBytes + entry.packed_size);
  }
  return index;
}

Bytes packed_data(Bytes member, uint64_t packed_size, uint64_t offset) {
  if (member.size() < kLocalBytes || !has_at(member, 0, "PK\3\4")) {
    fail("has no header at offset ", offset, kFetchAgain);
  }
  // These lengths may differ from the directory's, as they do in NumPy's archives.
  const uint64_t start = kLocalBytes + u16(member, 26) + u16(member, 28);
  if (!holds(member, start, packed_size)) {
    fail("at offset ", offset, " is cut off or overlaps the next", kFetchAgain);
  }
  return member.substr(start, packed_size);
}

}  // namespace spdl_nodes::formats::zip
