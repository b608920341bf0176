// Reads a buffer bit by bit, the most significant first.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace spdl_nodes::audio {

using Bytes = std::span<const uint8_t>;

// Past the end it reads ones, so that no run of zeros is endless; `is_spent` then says so.
class Bits {
 public:
  Bits(Bytes bytes, size_t offset) : bytes_(bytes), next_(offset) {}

  // The offset of the first byte of which no bit has been read.
  size_t offset() const { return next_ - held_ / 8; }
  bool is_spent() const { return offset() > bytes_.size(); }

  // 0 to 32 bits.
  uint32_t take(unsigned count) {
    refill();
    const uint32_t value = uint32_t(word_ >> 1 >> (63 - count));
    drop(count);
    return value;
  }

  int32_t take_signed(unsigned count) {
    return count ? int32_t(take(count) << (32 - count)) >> (32 - count) : 0;
  }

  // The number of zeros before the next one.
  uint32_t take_unary() {
    uint32_t zeros = 0;
    for (refill(); word_ >> 16 == 0; refill()) {
      zeros += 48;
      drop(48);
    }
    const unsigned last = std::countl_zero(word_);
    drop(last + 1);
    return zeros + last;
  }

  // A unary number, then `low_bits` more bits.
  uint32_t take_rice(unsigned low_bits) {
    refill();
    const unsigned zeros = std::countl_zero(word_), size = zeros + 1 + low_bits;
    if (size > kRefilled) [[unlikely]] {
      const uint32_t high = take_unary();
      return high << low_bits | take(low_bits);
    }
    // The top bits hold the closing one too, which stands for one of the zeros.
    const uint32_t value = uint32_t(word_ >> (64 - size)) + ((zeros - 1) << low_bits);
    drop(size);
    return value;
  }

 private:
  static constexpr unsigned kRefilled = 56;

  void refill() {
    uint64_t loaded = ~uint64_t(0);
    if (next_ + sizeof loaded <= bytes_.size()) [[likely]] {
      std::memcpy(&loaded, bytes_.data() + next_, sizeof loaded);
      if (std::endian::native == std::endian::little) loaded = __builtin_bswap64(loaded);
    } else {
      for (size_t at = next_; at < next_ + sizeof loaded; ++at) {
        loaded = loaded << 8 | (at < bytes_.size() ? bytes_[at] : 0xFF);
      }
    }
    word_ |= loaded >> held_;
    next_ += (63 - held_) / 8;
    held_ |= kRefilled;
  }

  void drop(unsigned count) {
    word_ <<= count;
    held_ -= count;
  }

  Bytes bytes_;
  size_t next_;
  uint64_t word_ = 0;
  unsigned held_ = 0;
};

}  // namespace spdl_nodes::audio
