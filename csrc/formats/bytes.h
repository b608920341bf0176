// Bounds-checked reading, which every parser here goes through.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace spdl_nodes::formats {

using Bytes = std::string_view;

// The input is damaged, cut off, past a limit or of another format.
struct FormatError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline constexpr const char* kFetchAgain = "; fetch or write the file again";

// Throws a FormatError whose message is the given texts and numbers.
template <typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::string message;
  const auto append = [&]<typename Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      message += std::to_string(part);
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw FormatError(message);
}

// Text from a file, made fit for a message.
inline std::string quote(Bytes text) {
  constexpr size_t kShown = 200;
  std::string result(text.substr(0, kShown));
  std::replace_if(result.begin(), result.end(), [](uint8_t c) { return c < 32 || c == 127; }, '?');
  return "'" + result + (text.size() > kShown ? "...'" : "'");
}

inline bool holds(Bytes bytes, uint64_t offset, uint64_t size) {
  return offset <= bytes.size() && size <= bytes.size() - offset;
}

// Parsers check lengths themselves, to say what is missing. This is the net beneath them.
inline Bytes slice(Bytes bytes, uint64_t offset, uint64_t size) {
  if (!holds(bytes, offset, size)) fail("The data is cut off", kFetchAgain);
  return {bytes.data() + offset, size};
}

inline bool has_at(Bytes bytes, uint64_t offset, Bytes text) {
  return holds(bytes, offset, text.size()) && Bytes(bytes.data() + offset, text.size()) == text;
}

template <typename T>
T little(Bytes bytes, uint64_t offset) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  T value;
  std::memcpy(&value, slice(bytes, offset, sizeof(T)).data(), sizeof(T));
  return value;
}

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

}  // namespace spdl_nodes::formats
