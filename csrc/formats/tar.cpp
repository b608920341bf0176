#include "tar.h"

#include <optional>

namespace spdl_nodes::formats::tar {
namespace {

constexpr uint64_t kRecord = 20 * kBlock;
constexpr uint64_t kMaxSize = uint64_t{1} << 60;

uint64_t padded(uint64_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

Bytes until_null(Bytes field) { return field.substr(0, field.find('\0')); }

bool is_zero(Bytes bytes) {
  return bytes.empty() || (!bytes[0] && !std::memcmp(&bytes[0], &bytes[0] + 1, bytes.size() - 1));
}

std::optional<uint64_t> number(Bytes digits, unsigned base) {
  uint64_t value = 0;
  for (const char c : digits) {
    if (unsigned(c - '0') >= base || (value = value * base + (c - '0')) > kMaxSize) return {};
  }
  return value;
}

// Octal between spaces, or GNU's base 256 for 8 GiB and more.
std::optional<uint64_t> numeric_field(Bytes field) {
  if (field[0] == '\x80') {
    uint64_t value = 0;
    for (const uint8_t byte : field.substr(1)) {
      if (value >= kMaxSize >> 8) return {};
      value = value << 8 | byte;
    }
    return value;
  }
  field = until_null(field);
  while (field.starts_with(' ')) field.remove_prefix(1);
  while (field.ends_with(' ')) field.remove_suffix(1);
  return number(field, 8);
}

template <typename Byte>
int64_t checksum(Bytes header) {
  // 256 bytes cannot overflow 16 bits, and narrow sums vectorise best.
  using Half = std::conditional_t<std::is_signed_v<Byte>, int16_t, uint16_t>;
  const char* bytes = header.data();
  Half first = 0, second = 0;
  for (int i = 0; i < 256; ++i) {
    first += Byte(bytes[i]);
    second += Byte(bytes[256 + i]);
  }
  int64_t sum = first + second;
  for (int i = 148; i < 156; ++i) sum += ' ' - Byte(bytes[i]);
  return sum;
}

// What the extended headers before a member say about it.
struct Extended {
  Bytes name, link, sparse_name;
  std::optional<uint64_t> size;
  bool sparse = false;
};

// Each record is "LENGTH KEY=VALUE\n".
void read_pax(Bytes records, uint64_t offset, Extended& extended) {
  while (!records.empty() && records[0]) {
    const size_t space = records.find(' ');
    const uint64_t length = number(records.substr(0, space), 10).value_or(0);
    const Bytes record = records.substr(0, length);
    const size_t equals = record.find('=');
    if (record.size() < length || equals == Bytes::npos || !record.ends_with('\n')) {
      fail("The tar's PAX header at offset ", offset, " is damaged", kFetchAgain);
    }
    const Bytes key = record.substr(space + 1, equals - space - 1);
    const Bytes value = record.substr(equals + 1, length - equals - 2);
    if (key == "path") {
      extended.name = value;
    } else if (key == "linkpath") {
      extended.link = value;
    } else if (key == "size" && !value.empty() && !(extended.size = number(value, 10))) {
      fail("The tar's PAX header at offset ", offset, " has the size ", quote(value), kFetchAgain);
    } else if (key.starts_with("GNU.sparse.") || key == "SUN.holesdata") {
      extended.sparse = true;
      if (key == "GNU.sparse.name") extended.sparse_name = value;
    }
    records.remove_prefix(length);
  }
}

Kind kind_of(char type, Bytes name) {
  switch (type) {
    case '1':
      return Kind::kHardLink;
    case '2':
      return Kind::kSymbolicLink;
    case '5':
    case 'D':  // With a list of its files, in an incremental backup.
      return Kind::kDirectory;
    case '3':
    case '4':
    case '6':
    case 'V':  // A volume's label.
      return Kind::kOther;
    default:  // POSIX takes unknown types for files.
      return name.ends_with('/') ? Kind::kDirectory : Kind::kFile;
  }
}

void describe(Bytes header, uint64_t size, const Extended& extended, uint64_t offset,
              Entry& entry) {
  const char type = header[156];
  const Bytes name = extended.sparse_name.empty() ? extended.name : extended.sparse_name;
  if (std::max(name.size(), extended.link.size()) > kMaxNameBytes) {
    fail("The tar member at offset ", offset, " has a name past the limit of ", kMaxNameBytes,
         " bytes; rename it");
  }
  entry.name.clear();
  // GNU's headers keep times where ustar's have the name's prefix.
  if (name.empty() && header[345] && has_at(header, 257, {"ustar\0", 6})) {
    entry.name.append(until_null(header.substr(345, 155))).push_back('/');
  }
  entry.name += name.empty() ? until_null(header.substr(0, 100)) : name;
  if (type == 'M') {
    fail("The tar member ", quote(entry.name), " at offset ", offset,
         " continues another volume; extract the volumes and write whole archives");
  }
  entry.kind = type == 'S' || extended.sparse ? Kind::kSparse : kind_of(type, entry.name);
  if (entry.is_link()) {
    entry.link = extended.link.empty() ? until_null(header.substr(157, 100)) : extended.link;
  }
  // Some writers give links and directories a size, but no data follows those.
  entry.size = type >= '1' && type <= '6' ? 0 : extended.size.value_or(size);
}

// Two zero blocks end an archive, but must not hide damage, or a second archive that `cat` added.
Found read_zeros(Bytes bytes, uint64_t offset, bool last, Entry& entry) {
  uint64_t zeros = 0;
  while (holds(bytes, zeros, kBlock) && is_zero(bytes.substr(zeros, kBlock))) zeros += kBlock;
  const auto skip = [&](uint64_t size) {
    entry = {Kind::kOther, {}, {}, 0, 0, size};
    return Found::kEntry;
  };
  const Bytes rest = bytes.substr(zeros);
  if (rest.size() < kRecord && !last) {
    return zeros > 3 * kBlock ? skip(zeros - 3 * kBlock) : Found::kNeedsMore;
  }
  if (is_zero(rest)) return Found::kEnd;
  if (is_header(rest)) {
    const bool whole_records = (offset + zeros) % kRecord == 0;
    if (zeros == 2 * kBlock || (zeros > kBlock && whole_records)) return skip(zeros);
  } else if (zeros > kBlock && rest.size() < kRecord) {
    // POSIX lets the last record end in leftovers. A real end marker after them shows damage.
    if (rest.size() < kBlock || !is_zero(rest.substr(rest.size() - kBlock))) return Found::kEnd;
  }
  fail("The tar has zeros instead of a header, and goes on at offset ", offset + zeros,
       kFetchAgain);
}

[[noreturn]] void fail_bad_header(uint64_t offset) {
  if (offset) fail("The tar header at offset ", offset, " has a bad checksum", kFetchAgain);
  fail("This is not a tar archive, or its header at offset 0 has a bad checksum", kFetchAgain);
}

}  // namespace

bool is_header(Bytes bytes) {
  if (bytes.size() < kBlock) return false;
  const auto stated = numeric_field(bytes.substr(148, 8));
  // Some old writers summed signed bytes.
  return stated && *stated &&
         (int64_t(*stated) == checksum<uint8_t>(bytes) ||
          int64_t(*stated) == checksum<int8_t>(bytes));
}

Found read_entry(Bytes bytes, uint64_t offset, bool last, Entry& entry) {
  Extended extended;
  for (uint64_t at = 0;;) {
    if (!holds(bytes, at, kBlock)) {
      if (!last) return Found::kNeedsMore;
      fail(offset + at ? "The tar is" : "This is not a tar archive, or it is",
           " cut off at offset ", offset + bytes.size(), kFetchAgain);
    }
    const Bytes header = bytes.substr(at, kBlock);
    if (!is_header(header)) {
      if (at == 0 && is_zero(header)) return read_zeros(bytes, offset, last, entry);
      fail_bad_header(offset + at);
    }
    const auto size = numeric_field(header.substr(124, 12));
    if (!size) fail("The tar header at offset ", offset + at, " has a bad size", kFetchAgain);
    const char type = header[156];
    const uint64_t start = at + kBlock;
    if (type != 'x' && type != 'X' && type != 'g' && type != 'L' && type != 'K') {
      describe(header, *size, extended, offset, entry);
      entry.start = start;
      // GNU's map of a sparse file goes on in blocks, each of which says whether another follows.
      for (bool goes_on = type == 'S' && header[482]; goes_on; entry.start += kBlock) {
        if (entry.start > kMaxHeaderBytes) {
          fail("The tar member ", quote(entry.name), " at offset ", offset,
               " is sparse, with a header past the limit; write the archive without --sparse");
        }
        if (!holds(bytes, entry.start, kBlock)) {
          if (!last) return Found::kNeedsMore;
          fail_cut_off(entry, offset);
        }
        goes_on = bytes[entry.start + 504];
      }
      entry.end = entry.start + padded(entry.size);
      return Found::kEntry;
    }
    if (start + *size > kMaxHeaderBytes) {
      fail("The tar member at offset ", offset, " has a name or extended header of ", at + *size,
           " bytes, past the limit of ", kMaxHeaderBytes, kFetchAgain);
    }
    if (holds(bytes, start, *size)) {
      const Bytes body = bytes.substr(start, *size);
      if (type == 'L') extended.name = until_null(body);
      if (type == 'K') extended.link = until_null(body);
      if (type == 'x' || type == 'X') read_pax(body, offset + at, extended);
    }
    // A global header holds comments, such as git's commit, and may be an archive's only entry.
    if (type == 'g' && at == 0) {
      entry = {Kind::kOther, {}, {}, start, *size, start + padded(*size)};
      return Found::kEntry;
    }
    at = start + padded(*size);
  }
}

void fail_cut_off(const Entry& entry, uint64_t offset) {
  fail("The tar member ", quote(entry.name), " at offset ", offset, " is cut off", kFetchAgain);
}

}  // namespace spdl_nodes::formats::tar
