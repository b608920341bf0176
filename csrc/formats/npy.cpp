#include "npy.h"

namespace spdl_nodes::formats::npy {
namespace {

// Reads the Python dict that a header is.
class Reader {
 public:
  Reader(Bytes text, uint64_t offset) : text_(text), offset_(offset) {}

  void read(Header& header) {
    unsigned seen = 0;
    expect("{");
    while (!take("}")) {
      const Bytes quoted = string();
      const Bytes key = quoted.substr(1, quoted.size() - 2);
      expect(":");
      if (key == "descr") {
        seen |= 1;
        header.descr.clear();
        copy_literal(header.descr, 0);
      } else if (key == "fortran_order") {
        seen |= 2;
        if (!(header.fortran_order = take("True"))) expect("False");
      } else if (key == "shape") {
        seen |= 4;
        read_shape(header);
      } else {
        fail_here();
      }
      end_item('}');
    }
    if (seen != 7 || peek() != kEnd) fail_here();
  }

 private:
  static constexpr int kEnd = -1;

  [[noreturn]] void fail_here() const {
    fail("The NPY header is damaged at offset ", offset_ + at_, kFetchAgain);
  }

  int peek() {
    while (at_ < text_.size() && (text_[at_] == ' ' || (text_[at_] >= 9 && text_[at_] <= 13)))
      ++at_;
    return at_ < text_.size() ? uint8_t(text_[at_]) : kEnd;
  }

  bool take(Bytes word) {
    peek();
    const bool found = has_at(text_, at_, word);
    if (found) at_ += word.size();
    return found;
  }

  void expect(Bytes word) {
    if (!take(word)) fail_here();
  }

  void end_item(char closing) {
    if (peek() != closing) expect(",");
  }

  // With its quotes, and its escapes left as they are.
  Bytes string() {
    take("u");  // Python 2.
    const int quote_mark = peek();
    if (quote_mark != '\'' && quote_mark != '"') fail_here();
    for (size_t start = at_++; at_ < text_.size(); ++at_) {
      if (text_[at_] == quote_mark) return text_.substr(start, ++at_ - start);
      if (text_[at_] == '\\') ++at_;
    }
    fail_here();
  }

  int64_t integer() {
    if (!is_digit(peek())) fail_here();
    int64_t value = 0;
    for (; at_ < text_.size() && is_digit(text_[at_]); ++at_) {
      if (value > INT64_MAX / 10 - 1) fail_here();
      value = value * 10 + (text_[at_] - '0');
    }
    take("L");  // Python 2.
    return value;
  }

  void read_shape(Header& header) {
    header.dimensions = 0;
    header.count = 1;
    expect("(");
    while (!take(")")) {
      if (header.dimensions == kMaxDimensions) {
        fail("The NPY array has more dimensions than the limit of ", kMaxDimensions, kFetchAgain);
      }
      const int64_t length = header.shape[header.dimensions++] = integer();
      if (__builtin_mul_overflow(header.count, length, &header.count)) fail_here();
      end_item(')');
    }
  }

  // Only strings, integers, lists and tuples get through to Python's literal_eval.
  void copy_literal(std::string& copy, int depth) {
    const int first = peek();
    if (first != '[' && first != '(') {
      is_digit(first) ? copy += std::to_string(integer()) : copy += string();
      return;
    }
    if (depth == kMaxNesting) {
      fail("The NPY dtype nests deeper than the limit of ", kMaxNesting, " brackets; flatten it");
    }
    const char closing = first == '[' ? ']' : ')';
    copy += text_[at_++];
    while (!take({&closing, 1})) {
      copy_literal(copy, depth + 1);
      if (peek() != closing) copy += ',';
      end_item(closing);
    }
    copy += closing;
  }

  Bytes text_;
  uint64_t offset_;
  size_t at_ = 0;
};

}  // namespace

Header parse(Bytes bytes) {
  if (!bytes.starts_with("\x93NUMPY")) {
    if (bytes.starts_with("PK")) fail("This is a ZIP or NPZ archive, not an NPY; use load_npz");
    fail(
        "This is not an NPY file: it does not start with NumPy's signature; write it with np.save");
  }
  const uint8_t version = little<uint8_t>(bytes, 6);
  if (version < 1 || version > 3) {
    fail("The NPY file has version ", version, ", and only 1 to 3 exist", kFetchAgain);
  }
  const uint64_t start = version == 1 ? 10 : 12;
  const uint64_t size = version == 1 ? little<uint16_t>(bytes, 8) : little<uint32_t>(bytes, 8);
  if (size > kMaxHeaderBytes) {
    fail("The NPY header has ", size, " bytes, past the limit of ", kMaxHeaderBytes,
         "; save the array's fields separately");
  }
  if (!holds(bytes, start, size)) {
    fail("The NPY header is cut off at offset ", bytes.size(), kFetchAgain);
  }
  Header header;
  header.utf8 = version == 3;
  header.data_offset = start + size;
  Reader(bytes.substr(start, size), start).read(header);
  return header;
}

}  // namespace spdl_nodes::formats::npy
