// One fuzz target a parser, chosen by the environment variable FUZZ_PARSER. Each may refuse its
// input with a FormatError, and must otherwise describe bytes that lie inside it.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <vector>

#include "crc32c.h"
#include "csv.h"
#include "example.h"
#include "npy.h"
#include "records.h"
#include "tar.h"
#include "tar_index.h"
#include "tfrecord.h"
#include "wav.h"
#include "zip.h"

#define REQUIRE(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "Failed: %s\n", #condition), std::abort()))

namespace spdl_nodes::formats::fuzz {
namespace {

// Has exactly the size of its bytes, so that AddressSanitizer sees a read of one too many.
using Memory = std::vector<char>;

Memory copy_of(Bytes bytes) { return {bytes.begin(), bytes.end()}; }
Bytes view_of(const Memory& memory) { return {memory.data(), memory.size()}; }

bool is_inside(Bytes part, Bytes whole) {
  return part.empty() || holds(whole, part.data() - whole.data(), part.size());
}

void wav_target(Bytes bytes) {
  for (const bool allow_truncated : {true, false}) {
    const wav::Wav wav = wav::parse(bytes, allow_truncated);
    REQUIRE(is_inside(wav.samples, bytes));
    REQUIRE(wav.frames() * wav.channels * wav.width == wav.samples.size());
    Memory output(wav.frames() * wav.channels * wav.array_width());
    if (wav.array_width() != wav.width) wav::widen(wav, output.data());
  }
}

void npy_target(Bytes bytes) {
  const npy::Header header = npy::parse(bytes);
  REQUIRE(header.data_offset <= bytes.size() && header.count >= 0 && !header.descr.empty());
  REQUIRE(header.dimensions <= npy::kMaxDimensions);
}

void zip_target(Bytes bytes) {
  const zip::Directory directory = zip::find_directory(bytes, bytes.size());
  REQUIRE(holds(bytes, directory.offset, directory.size));
  const Memory listing = copy_of(bytes.substr(directory.offset, directory.size));
  const zip::Index index = zip::read_directory(view_of(listing), directory);
  REQUIRE(index.names.offsets.size() == index.entries.size() + 1);
  for (const zip::Entry& entry : index.entries) {
    REQUIRE(entry.size >= 0 && holds(bytes, entry.start, entry.end - entry.start));
    const Memory member = copy_of(bytes.substr(entry.start, entry.end - entry.start));
    const Bytes data = zip::packed_data(view_of(member), entry.packed_size, entry.start);
    REQUIRE(is_inside(data, view_of(member)));
  }
}

// Where the files of a tar lie, up to its first link, if it arrives `step` bytes at a time. The
// last element says whether it was damaged.
std::vector<uint64_t> stream_tar(Bytes bytes, uint64_t step) {
  std::vector<uint64_t> places;
  tar::Entry entry;
  try {
    for (uint64_t offset = 0, held = 0;;) {
      const Memory block = copy_of(bytes.substr(offset, held));
      const bool last = offset + held > bytes.size();
      const tar::Found found = tar::read_entry(view_of(block), offset, last, entry);
      if (found == tar::Found::kNeedsMore) {
        REQUIRE(!last);
        held = 2 * held + step;
        continue;
      }
      if (found == tar::Found::kEnd || entry.is_link()) break;
      REQUIRE(entry.end > 0 && entry.start + entry.size <= entry.end);
      if (!holds(bytes, offset, entry.end)) tar::fail_cut_off(entry, offset);
      if (entry.kind == tar::Kind::kFile) places.push_back(offset + entry.start);
      offset += entry.end;
      held = 0;
    }
    places.push_back(0);
  } catch (const FormatError&) {
    places.push_back(1);
  }
  return places;
}

void check_tar(Bytes bytes) {
  Source source(bytes);
  const tar::Index index = tar::build_index(source);
  for (size_t i = 0; i < index.sizes.size(); ++i) {
    REQUIRE(holds(bytes, index.offsets[i], index.sizes[i]));
  }
  const std::vector<uint64_t> places = stream_tar(bytes, 300);
  REQUIRE(places == stream_tar(bytes, bytes.size() + 1));
  REQUIRE(places.size() - 1 <= index.offsets.size() && !(places.back() && index.damage.empty()));
  REQUIRE(std::equal(places.begin(), places.end() - 1, index.offsets.begin()));
}

// Mutations cannot find checksums, so the input runs again with those of its headers made right.
void tar_target(Bytes bytes) {
  check_tar(bytes);
  Memory mended = copy_of(bytes);
  for (size_t at = 0; at + tar::kBlock <= mended.size(); at += tar::kBlock) {
    char* header = &mended[at];
    if (header[155] != ' ') continue;
    std::memset(header + 148, ' ', 8);
    unsigned sum = 0;
    for (const uint8_t byte : Bytes(header, tar::kBlock)) sum += byte;
    std::snprintf(header + 148, 7, "%06o", sum & 0777777);
  }
  check_tar(view_of(mended));
}

void check_example(Bytes bytes) try {
  for (const example::Feature& feature : example::parse(bytes)) {
    REQUIRE(is_inside(feature.name, bytes));
    REQUIRE(feature.numbers.size() % (feature.kind == example::Kind::kInt64 ? 8 : 4) == 0);
    for (const Bytes string : feature.strings) REQUIRE(is_inside(string, bytes));
  }
} catch (const FormatError&) {
}

// The input is tried as an Example, and as records whose length checksums are made right.
void tfrecord_target(Bytes bytes) {
  check_example(bytes);
  REQUIRE(crc32c(bytes) == portable_crc32c(bytes));
  Source unmended(bytes);
  tfrecord::build_index(unmended);
  Memory mended = copy_of(bytes);
  for (uint64_t at = 0; holds(bytes, at, tfrecord::kHeaderBytes);) {
    const uint32_t crc = tfrecord::masked_crc(bytes.substr(at, 8));
    std::memcpy(&mended[at + 8], &crc, 4);
    at += 16 + std::min<uint64_t>(little<uint64_t>(bytes, at), bytes.size());
  }
  Source source(view_of(mended));
  const tfrecord::Index index = tfrecord::build_index(source);
  for (size_t i = 0; i < index.sizes.size(); ++i) {
    const uint64_t start = index.offsets[i], size = index.sizes[i];
    REQUIRE(holds(bytes, start, size + tfrecord::kTrailerBytes));
    const Memory data = copy_of(bytes.substr(start, size));
    check_example(view_of(data));
    tfrecord::check_data(view_of(data), bytes.substr(start + size), start);
  }
}

// Each block's start, end, count and line, then why it stopped, if `step` bytes arrive at a time.
std::vector<int64_t> stream_text(Bytes bytes, const text::Grammar& grammar, size_t block_bytes,
                                 size_t step) {
  std::vector<int64_t> found;
  for (int64_t offset = 0, line = 0, end = step;; end += step) {
    const Memory held = copy_of(bytes.substr(offset, end - offset));
    const auto sequel = size_t(end) > bytes.size() ? text::Sequel::kEnd : text::Sequel::kMore;
    const text::Split split = text::split(view_of(held), grammar, sequel, block_bytes, SIZE_MAX);
    for (const text::Block& block : split.blocks) {
      REQUIRE(block.count > 0 && holds(view_of(held), block.start, block.end - block.start));
      for (const int64_t value : {offset + block.start, offset + block.end, block.count,
                                  line + block.line}) {
        found.push_back(value);
      }
    }
    REQUIRE(size_t(split.offset) <= held.size());
    offset += split.offset, line += split.line;
    if (sequel == text::Sequel::kMore) continue;
    found.push_back(int64_t(split.stop));
    return found;
  }
}

// The first two bytes choose the grammar and the sizes.
void text_target(Bytes bytes) {
  if (bytes.size() < 2) return;
  const unsigned rules = uint8_t(bytes[0]), sizes = uint8_t(bytes[1]);
  bytes.remove_prefix(2);
  const text::Grammar grammar = {
      text::Kind(rules % 8 % 5), 1 << sizes / 64 % 3, bool(rules & 8),  bool(rules & 16),
      rules & 32 ? '\t' : ',',   rules & 64 ? -1 : '"', bool(rules & 128),
  };
  const size_t block_bytes = sizes % 8 * 5, step = 1 + sizes / 8 % 8 + bytes.size() / 64;
  const auto found = stream_text(bytes, grammar, block_bytes, bytes.size() + 1);
  REQUIRE(found == stream_text(bytes, grammar, block_bytes, step));
  std::vector<text::Field> fields;
  std::string room;
  for (size_t at = 0; at + 1 < found.size(); at += 4) {
    // An index reads from one block's start to the next one's.
    const int64_t end = at + 5 < found.size() ? found[at + 4] : found[at + 1];
    const Memory block = copy_of(bytes.substr(found[at], end - found[at]));
    text::with_scanner(view_of(block), grammar, true, [&](auto scanner) {
      int64_t count = 0;
      for (text::Record record; scanner.next(record); ++count) {
        REQUIRE(record.start <= record.end && record.end <= block.size());
        const Memory row = copy_of(view_of(block).substr(record.start, record.end - record.start));
        text::split_fields(view_of(row), grammar, fields);
        for (const text::Field& field : fields) {
          REQUIRE(is_inside(field.text, view_of(row)));
          REQUIRE(text::unescaped(field, grammar, room).size() <= field.text.size());
        }
      }
      REQUIRE(count == found[at + 2]);
    });
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto target =
      std::map<Bytes, void (*)(Bytes)>{
          {"npy", npy_target}, {"tar", tar_target}, {"tfrecord", tfrecord_target},
          {"wav", wav_target}, {"zip", zip_target}, {"text", text_target},
      }
          .at(std::getenv("FUZZ_PARSER"));
  try {
    target({reinterpret_cast<const char*>(data), size});
  } catch (const FormatError&) {
  }
  return 0;
}

}  // namespace spdl_nodes::formats::fuzz
