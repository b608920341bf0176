// One channel of one FLAC frame. Sums wrap, so that damaged data is harmless until its checksum fails.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "bits.h"

namespace spdl_nodes::audio::flac {

struct Predictor {
  unsigned order, shift = 0;
  // The first is for the latest sample.
  std::array<int32_t, 32> weights = {};
};

inline bool read_residuals(Bits& shared, unsigned order, unsigned count, int32_t* samples) {
  Bits bits = shared;  // A copy stays in registers, as no store to `samples` can change it.
  const unsigned method = bits.take(2), splits = bits.take(4), size = count >> splits;
  if (method > 1 || size << splits != count || size < order) return false;
  const unsigned width = 4 + method, escape = (1u << width) - 1;
  for (unsigned i = order, end = size; end <= count; end += size) {
    if (const unsigned low_bits = bits.take(width); low_bits == escape) {
      for (const unsigned raw = bits.take(5); i < end; ++i) samples[i] = bits.take_signed(raw);
    } else {
      for (; i < end; ++i) {
        const uint32_t folded = bits.take_rice(low_bits);
        samples[i] = int32_t(folded >> 1 ^ -(folded & 1));
      }
    }
  }
  shared = bits;
  return true;
}

// A kOrder of 0 stands for any order.
template <unsigned kOrder>
void predict(const Predictor predictor, unsigned count, int32_t* samples) {
  const unsigned order = kOrder ? kOrder : predictor.order;
  int32_t latest = samples[order - 1];
  for (size_t i = order; i < count; ++i) {
    int64_t sum = 0;
    // The oldest first: only the last product has to wait for the turn before.
    for (size_t age = order - 1; age > 0; --age) {
      sum += int64_t(predictor.weights[age]) * samples[i - 1 - age];
      asm("" : "+r"(sum));  // A vector load of samples that were just stored would stall.
    }
    sum += int64_t(predictor.weights[0]) * latest;
    samples[i] = latest = int32_t(samples[i] + (sum >> predictor.shift));
  }
}

template <unsigned... kLess>
void predict(const Predictor& predictor, unsigned count, int32_t* samples,
             std::integer_sequence<unsigned, kLess...>) {
  const bool is_done =
      ((predictor.order == kLess + 1 && (predict<kLess + 1>(predictor, count, samples), true)) || ...);
  if (!is_done && predictor.order) predict<0>(predictor, count, samples);
}

inline bool read_predicted(Bits& bits, unsigned kind, unsigned width, unsigned count,
                           int32_t* samples) {
  constexpr int32_t kFixed[5][4] = {{}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
  const bool is_fixed = kind >= 8 && kind <= 12;
  if (!is_fixed && kind < 32) return false;
  Predictor predictor = {is_fixed ? kind - 8 : kind - 31};
  if (predictor.order > count) return false;
  for (unsigned i = 0; i < predictor.order; ++i) samples[i] = bits.take_signed(width);
  if (is_fixed) {
    std::copy_n(kFixed[predictor.order], 4, predictor.weights.begin());
  } else {
    const unsigned precision = bits.take(4) + 1;
    predictor.shift = bits.take(5);
    if (precision > 15 || predictor.shift > 15) return false;
    for (unsigned i = 0; i < predictor.order; ++i) predictor.weights[i] = bits.take_signed(precision);
  }
  if (!read_residuals(bits, predictor.order, count, samples)) return false;
  // Encoders keep to 12 weights unless they are told otherwise.
  predict(predictor, count, samples, std::make_integer_sequence<unsigned, 12>());
  return true;
}

inline bool read_subframe(Bits& bits, unsigned width, unsigned count, int32_t* samples) {
  if (bits.take(1)) return false;
  const unsigned kind = bits.take(6), wasted = bits.take(1) ? bits.take_unary() + 1 : 0;
  if (wasted >= width) return false;
  width -= wasted;
  if (kind == 0) {
    std::fill_n(samples, count, bits.take_signed(width));
  } else if (kind == 1) {
    for (unsigned i = 0; i < count; ++i) samples[i] = bits.take_signed(width);
  } else if (!read_predicted(bits, kind, width, count, samples)) {
    return false;
  }
  for (unsigned i = 0; wasted && i < count; ++i) samples[i] <<= wasted;
  return true;
}

}  // namespace spdl_nodes::audio::flac
