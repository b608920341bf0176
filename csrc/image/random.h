// SplitMix64. Saved runs depend on every draw made from it, so its output must never change.
#pragma once

#include <cstdint>

namespace spdl_nodes::image {

class Random {
 public:
  Random(uint64_t seed, uint64_t stream) : state_(mix(mix(seed + kIncrement) ^ stream)) {}

  // Uniform in [low, high).
  double uniform(double low, double high) {
    return low + (high - low) * (static_cast<double>(bits() >> 11) * 0x1p-53);
  }

  // Uniform in 0..last. The bias of the remainder is below 2^-32.
  int up_to(int last) { return static_cast<int>(bits() % (static_cast<uint64_t>(last) + 1)); }

  bool chance(double probability) { return uniform(0, 1) < probability; }

  uint64_t bits() { return mix(state_ += kIncrement); }

 private:
  static constexpr uint64_t kIncrement = 0x9E3779B97F4A7C15;

  static uint64_t mix(uint64_t word) {
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
    return word ^ (word >> 31);
  }

  uint64_t state_;
};

}  // namespace spdl_nodes::image
