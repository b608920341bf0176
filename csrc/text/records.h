// Finds the records of text: lines, paragraphs, CSV rows and the elements of a JSON array.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

namespace spdl_nodes::text {

using Bytes = std::string_view;

enum class Kind { kLines, kParagraphs, kCsv, kJsonArray, kWhole };

struct Grammar {
  Kind kind = Kind::kLines;
  // The bytes of a code unit: 1, or 2 and 4 for UTF-16 and UTF-32.
  int unit = 1;
  bool is_big_endian = false;
  // Leaves out lines of white space, and in CSV rows of bare delimiters.
  bool skips_blank = false;
  int delimiter = ',';
  // Negative if nothing is quoted.
  int quote = '"';
  // Spaces before a field are no part of it.
  bool skips_spaces = false;
};

// Offsets are in bytes, and lines count from 0.
struct Record {
  size_t start, end;
  int64_t line;
};

// A line ends with LF, CRLF or CR. Unless the data `is_final`, a record that more data could
// change is left for the next scanner, which starts at `offset()`.
template <int kUnit>
class Scanner {
 public:
  Scanner(Bytes data, const Grammar& grammar, bool is_final)
      : data_(data),
        grammar_(grammar),
        is_final_(is_final),
        size_((data.size() + (is_final ? kUnit - 1 : 0)) / kUnit) {}

  bool next(Record& record) {
    if (!skip_gap()) return false;
    Place place = place_;
    size_t end = 0;
    if (!read(place, end)) return false;
    record = {bytes(place_.at), bytes(end), place_.line};
    place_ = place;
    return true;
  }

  size_t offset() const { return bytes(place_.at); }
  int64_t line() const { return place_.line; }
  // Whether a JSON array's closing bracket has been seen.
  bool is_closed() const { return is_closed_; }
  // Whether each quoted field so far has ended at a delimiter or a line's end.
  bool is_regular() const { return is_regular_; }

 private:
  struct Place {
    size_t at = 0;
    int64_t line = 0;
  };

  // The next place of one character. Searches only go forward, so each byte is looked at once.
  struct Found {
    size_t at = 0;
    bool is_known = false;
  };

  size_t bytes(size_t units) const { return std::min(units * kUnit, data_.size()); }

  int64_t get(size_t at) const {
    if (kUnit > 1 && (at + 1) * kUnit > data_.size()) return 0xFFFD;  // It is cut off.
    uint32_t value = 0;
    for (int i = 0; i < kUnit; ++i) {
      value = value << 8 | uint8_t(data_[at * kUnit + (grammar_.is_big_endian ? i : kUnit - 1 - i)]);
    }
    return value;
  }

  size_t find(int character, size_t from, Found& found) const {
    if (found.is_known && found.at >= from) return found.at;
    size_t at = from;
    if (character < 0) {
      at = size_;
    } else if (kUnit == 1) {
      at = std::min(data_.find(char(character), from), size_);
    } else {
      while (at < size_ && get(at) != character) ++at;
    }
    found = {at, true};
    return at;
  }

  size_t line_end(size_t from) { return std::min(find('\n', from, lf_), find('\r', from, cr_)); }

  // Moves past the line end at `end`, if it is known to be whole.
  bool pass(size_t end, Place& place) const {
    if (end == size_) {
      if (is_final_) place.at = end;
      return is_final_;
    }
    const bool is_cr = get(end) == '\r';
    if (is_cr && end + 1 == size_ && !is_final_) return false;
    place = {end + 1 + (is_cr && end + 1 < size_ && get(end + 1) == '\n'), place.line + 1};
    return true;
  }

  size_t skip_spaces(size_t at, int64_t also = -1) const {
    while (at < size_ && (get(at) == ' ' || get(at) == '\t' || get(at) == also)) ++at;
    return at;
  }

  bool ends_line(size_t at) const { return at == size_ || get(at) == '\n' || get(at) == '\r'; }

  // Moves to where a record starts, and returns whether one does.
  bool skip_gap() {
    const Kind kind = grammar_.kind;
    if (kind == Kind::kWhole || (kind == Kind::kLines && !grammar_.skips_blank)) {
      return place_.at < size_;
    }
    const int also = kind == Kind::kCsv && grammar_.skips_blank ? grammar_.delimiter : -1;
    while (place_.at < size_) {
      const size_t end = skip_spaces(place_.at, also);
      if (!ends_line(end) || keeps_delimiters(end)) return true;
      if (!pass(end, place_)) break;
    }
    return false;
  }

  // A tab is white space, but a row of tabs is a row like any of bare delimiters.
  bool keeps_delimiters(size_t end) const {
    if (grammar_.kind != Kind::kCsv || grammar_.skips_blank) return false;
    for (size_t at = place_.at; at < end; ++at) {
      if (get(at) == grammar_.delimiter) return true;
    }
    return false;
  }

  bool read(Place& place, size_t& end) {
    switch (grammar_.kind) {
      case Kind::kLines:
        return pass(end = line_end(place.at), place);
      case Kind::kParagraphs:
        return read_paragraph(place, end);
      case Kind::kCsv:
        return read_row(place, end);
      case Kind::kJsonArray:
        return read_element(place, end);
      case Kind::kWhole:
        return pass(end = size_, place);
    }
    return false;
  }

  bool read_paragraph(Place& place, size_t& end) {
    while (pass(end = line_end(place.at), place)) {
      const size_t text = skip_spaces(place.at);
      if (ends_line(text)) return text < size_ || is_final_;
    }
    return false;
  }

  // A quote opens a field only at the field's start. Elsewhere it is text, as in 5" disk.
  bool opens_field(size_t quote, size_t start) const {
    while (grammar_.skips_spaces && quote > start && get(quote - 1) == ' ') --quote;
    return quote == start || get(quote - 1) == grammar_.delimiter;
  }

  bool read_row(Place& place, size_t& end) {
    const size_t start = place.at;
    while (true) {
      const size_t quote = find(grammar_.quote, place.at, quote_);
      if ((end = line_end(place.at)) <= quote) return pass(end, place);
      place.at = quote + 1;
      if (opens_field(quote, start) && !pass_quoted(place)) return false;
    }
  }

  bool pass_quoted(Place& place) {
    while (true) {
      const size_t quote = find(grammar_.quote, place.at, quote_);
      for (size_t end; (end = line_end(place.at)) < quote;) {
        if (!pass(end, place)) return false;
      }
      if (quote + 1 >= size_ && !is_final_) return false;
      place.at = std::min(quote + 1, size_);
      if (place.at < size_ && get(place.at) == grammar_.quote) {
        ++place.at;
        continue;
      }
      is_regular_ &= quote < size_ && (ends_line(place.at) || get(place.at) == grammar_.delimiter);
      return true;
    }
  }

  // It checks no syntax: whatever is wrong ends up inside an element, which then fails to parse.
  bool read_element(Place& place, size_t& end) {
    bool is_in_string = false;
    for (int64_t depth = 0; place.at < size_;) {
      const int64_t unit = get(end = place.at);
      if (unit == '\n' || unit == '\r') {
        if (!pass(end, place)) return false;
        continue;
      }
      ++place.at;
      if (is_in_string) {
        if (unit == '\\' && !ends_line(place.at)) ++place.at;
        is_in_string = unit != '"';
      } else if (unit == '"') {
        is_in_string = true;
      } else if (unit == '[' || unit == '{') {
        ++depth;
      } else if (depth > 0) {
        depth -= unit == ']' || unit == '}';
      } else if (unit == ',') {
        return true;
      } else if (unit == ']') {
        return close_array(place, end);
      }
    }
    return false;
  }

  bool close_array(Place& place, size_t& end) {
    if (!is_final_) return false;
    for (size_t text; (text = skip_spaces(place.at)) < size_;) {
      if (!ends_line(text)) end = size_;
      pass(line_end(text), place);
    }
    place.at = size_;
    return is_closed_ = true;
  }

  const Bytes data_;
  const Grammar grammar_;
  const bool is_final_;
  const size_t size_;
  Place place_;
  Found lf_, cr_, quote_;
  bool is_closed_ = false, is_regular_ = true;
};

// Calls `use` with the scanner that suits the grammar.
template <typename Use>
auto with_scanner(Bytes data, const Grammar& grammar, bool is_final, Use use) {
  if (grammar.unit == 2) return use(Scanner<2>(data, grammar, is_final));
  if (grammar.unit == 4) return use(Scanner<4>(data, grammar, is_final));
  return use(Scanner<1>(data, grammar, is_final));
}

// Whole records. A final scanner of its bytes finds them again, and no others.
struct Block {
  int64_t start, end, count, line;
};

// What follows the data: more of it, nothing, or something that cannot be read.
enum class Sequel { kMore, kEnd, kDamage };
enum class Stop { kNone, kTooLong, kUnclosed };

struct Split {
  std::vector<Block> blocks;
  // Where the next call goes on, or where the record that has stopped this one starts.
  int64_t offset = 0, line = 0;
  Stop stop = Stop::kNone;
};

// Ends each block with the record that brings it to `block_bytes`, however the data arrives.
Split split(Bytes data, const Grammar& grammar, Sequel sequel, size_t block_bytes, size_t longest);

}  // namespace spdl_nodes::text
