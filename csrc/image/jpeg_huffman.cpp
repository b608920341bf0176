#include "jpeg_huffman.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <memory>

#include "kernels.h"

#ifdef __x86_64__
#define FAST_SHIFTS __attribute__((target("bmi2")))
#else
#define FAST_SHIFTS
#endif
#define ALWAYS_INLINE __attribute__((always_inline)) inline

namespace spdl_nodes::image {
namespace {

constexpr int kLookupBits = 11;
constexpr int kMaxCodeBits = 16;
constexpr int kMaxValueBits = 11;
constexpr int kLastCoefficient = DCTSIZE2 - 1;
// Below this, building the tables takes longer than they save.
constexpr size_t kMinScanBytes = 2048;
// The end of the data is only checked between MCUs, so the longest MCU must fit behind it.
constexpr size_t kSlackBytes = D_MAX_BLOCKS_IN_MCU * DCTSIZE2 * 4 + 32;

// Advances that no coefficient has, and that leave the inner loop.
constexpr uint8_t kEndOfBlock = 64, kLongCode = 65, kIrregular = 66;

// A code, followed by the bits of a coefficient's value.
struct Symbol {
  uint8_t advance;      // Along the zigzag, from the last coefficient to this one.
  uint8_t code_end;     // The offset of the code's last bit.
  uint8_t value_shift;  // 63 less the number of value bits.

  unsigned end() const { return code_end + 64 - value_shift; }
};

// Up to two symbols, both measured from the start of the first. A lone one is there twice.
struct alignas(8) Entry {
  uint8_t bits;
  Symbol first, second;
};

constexpr auto kZigzag = [] {
  std::array<uint8_t, DCTSIZE2> order = {};
  int count = 0;
  for (int diagonal = 0; diagonal < 2 * DCTSIZE - 1; ++diagonal) {
    for (int i = 0; i <= diagonal; ++i) {
      const int row = diagonal % 2 ? i : diagonal - i, column = diagonal - row;
      if (row < DCTSIZE && column < DCTSIZE) order[count++] = row * DCTSIZE + column;
    }
  }
  return order;
}();

// The value of n bits, indexed by those bits behind a leading one.
constexpr auto kValues = [] {
  std::array<int16_t, 2 << kMaxValueBits> values = {};
  for (int lead = 2; lead <= 1 << kMaxValueBits; lead *= 2) {
    for (int raw = 0; raw < lead; ++raw) values[lead + raw] = raw < lead / 2 ? raw - lead + 1 : raw;
  }
  return values;
}();

Symbol make_symbol(int code_bits, int meaning, bool is_dc) {
  const int zeros = meaning >> 4, value_bits = meaning & 15;
  if (value_bits > kMaxValueBits) return {kIrregular, 0, 63};
  const bool ends_block = !is_dc && value_bits == 0 && zeros != 15;
  return {uint8_t(ends_block ? kEndOfBlock : zeros + 1), uint8_t(code_bits - 1),
          uint8_t(63 - value_bits)};
}

}  // namespace

struct HuffmanDecoder::Table {
  Entry entries[1 << kLookupBits];
  JHUFF_TBL definition;
  bool is_dc;

  bool is_of(const JHUFF_TBL& other) const {
    return std::memcmp(definition.bits, other.bits, sizeof other.bits) == 0 &&
           std::memcmp(definition.huffval, other.huffval, sizeof other.huffval) == 0;
  }

  // libjpeg has checked that the definition's codes fit their lengths.
  void build(const JHUFF_TBL& from, bool for_dc) {
    definition = from;
    is_dc = for_dc;
    Entry* next = entries;
    const auto* meaning = from.huffval;
    for (int length = 1; length <= kLookupBits; ++length) {
      for (int i = 0; i < from.bits[length]; ++i) {
        const Symbol symbol = make_symbol(length, *meaning++, is_dc);
        const Entry entry = {uint8_t(symbol.end()), symbol, symbol};
        next = std::fill_n(next, 1 << (kLookupBits - length), entry);
      }
    }
    constexpr Symbol kLong = {kLongCode, 0, 63};
    std::fill(next, std::end(entries), Entry{0, kLong, kLong});
    if (!is_dc) pair_up();
  }

  // Only the second symbol's code has to be within the lookup; its value bits may lie beyond.
  void pair_up() {
    for (unsigned index = 0; index < std::size(entries); ++index) {
      Entry& entry = entries[index];
      if (entry.first.advance >= kEndOfBlock || entry.bits >= kLookupBits) continue;
      Symbol second = entries[(index << entry.bits) % std::size(entries)].first;
      second.code_end += entry.bits;
      if (second.advance >= kEndOfBlock || second.code_end >= kLookupBits) continue;
      second.advance += entry.first.advance;
      entry.second = second;
      entry.bits = second.end();
    }
  }

  __attribute__((noinline)) Symbol find_long_code(uint64_t bits) const {
    unsigned first_code = 0, first_index = 0;
    for (int length = 1; length <= kMaxCodeBits; ++length) {
      const unsigned rank = (bits >> (64 - length)) - first_code, count = definition.bits[length];
      if (rank < count) return make_symbol(length, definition.huffval[first_index + rank], is_dc);
      first_code = (first_code + count) * 2;
      first_index += count;
    }
    return {kIrregular, 0, 63};
  }
};

namespace {

using BitReader = HuffmanDecoder::BitReader;
using Table = HuffmanDecoder::Table;

// Most files have the same tables as the last, and a copy costs a tenth as much as building one.
const Table& kept_table(const JHUFF_TBL& definition, bool is_dc, int number) {
  thread_local std::unique_ptr<Table> kept[2][NUM_HUFF_TBLS];
  std::unique_ptr<Table>& table = kept[is_dc][number];
  if (table && table->is_of(definition)) return *table;
  if (!table) table = std::make_unique<Table>();
  table->build(definition, is_dc);
  return *table;
}

// Leaves at least 56 bits. A step takes at most 27, so a lookup never has to wait for a refill.
ALWAYS_INLINE void refill(BitReader& reader) {
  uint64_t word;
  std::memcpy(&word, reader.next, sizeof word);
  if constexpr (std::endian::native == std::endian::little) word = __builtin_bswap64(word);
  reader.bits |= word >> reader.count;
  reader.next += (63 - reader.count) / 8;
  reader.count |= 56;
}

ALWAYS_INLINE const Entry& look_up(BitReader& reader, const Table& table) {
  const Entry& entry = table.entries[reader.bits >> (64 - kLookupBits)];
  refill(reader);
  return entry;
}

ALWAYS_INLINE void consume(BitReader& reader, unsigned count) {
  reader.bits <<= count;
  reader.count -= count;
}

ALWAYS_INLINE int value_of(const Symbol& symbol, uint64_t bits) {
  return kValues[(bits << symbol.code_end | uint64_t{1} << 63) >> symbol.value_shift];
}

ALWAYS_INLINE Symbol first_symbol(const Entry& entry, const Table& table, uint64_t bits) {
  if (entry.first.advance == kLongCode) [[unlikely]] return table.find_long_code(bits);
  return entry.first;
}

template <bool kStore>
ALWAYS_INLINE bool decode_ac(BitReader& reader, const Table& table, JCOEF* block) {
  size_t position = 0;
  const auto store = [&](const Symbol& symbol) {
    if constexpr (kStore) block[kZigzag[position + symbol.advance]] = value_of(symbol, reader.bits);
  };
  while (true) {
    const Entry& entry = look_up(reader, table);
    if (position + entry.second.advance < kLastCoefficient) [[likely]] {
      store(entry.first);
      store(entry.second);
      position += entry.second.advance;
      consume(reader, entry.bits);
      continue;
    }
    // Near the end of the block, the second symbol might belong to the next block.
    const Symbol symbol = first_symbol(entry, table, reader.bits);
    if (symbol.advance == kEndOfBlock) {
      consume(reader, symbol.end());
      return true;
    }
    if (position + symbol.advance > kLastCoefficient) return false;
    store(symbol);
    position += symbol.advance;
    consume(reader, symbol.end());
    if (position == kLastCoefficient) return true;
  }
}

}  // namespace

bool HuffmanDecoder::suits(jpeg_decompress_struct& info) {
#ifdef __x86_64__
  if (&kernels() != &kAvx2Kernels) return false;  // They vouch for FAST_SHIFTS.
#endif
  return kHooksAreKnown && !info.arith_code && !jpeg_has_multiple_scans(&info) &&
         info.src->bytes_in_buffer >= kMinScanBytes;
}

HuffmanDecoder::HuffmanDecoder(const jpeg_decompress_struct& info, int first_column,
                               int end_column, Scratch& scratch)
    : block_count_(info.blocks_in_MCU),
      columns_(info.MCUs_per_row),
      first_column_(first_column),
      end_column_(end_column),
      input_(info.src->next_input_byte),
      input_end_(input_ + info.src->bytes_in_buffer),
      interval_mcus_(info.restart_interval),
      mcus_until_restart_(info.restart_interval),
      interval_(scratch.take<uint8_t>(info.src->bytes_in_buffer + kSlackBytes)) {
  Table* built[2][NUM_HUFF_TBLS] = {};
  const auto table = [&](bool is_dc, int number) {
    Table*& slot = built[is_dc][number];
    if (!slot) {
      const auto* definitions = is_dc ? info.dc_huff_tbl_ptrs : info.ac_huff_tbl_ptrs;
      // A copy, since this thread may start on another file before this one is done.
      slot = scratch.take<Table>(1);
      *slot = kept_table(*definitions[number], is_dc, number);
    }
    return slot;
  };
  for (int i = 0; i < block_count_; ++i) {
    const int component = info.MCU_membership[i];
    const jpeg_component_info& coding = *info.cur_comp_info[component];
    blocks_[i] = {table(true, coding.dc_tbl_no), table(false, coding.ac_tbl_no), component};
  }
  load_interval();
}

// Copies the data up to the next marker, without the zero that follows each 0xFF.
void HuffmanDecoder::load_interval() {
  uint8_t* out = interval_;
  while (input_ < input_end_) {
    const auto* found = static_cast<const uint8_t*>(std::memchr(input_, 0xFF, input_end_ - input_));
    const uint8_t* stop = found ? found : input_end_;
    out = std::copy(input_, stop, out);
    input_ = stop;
    if (input_end_ - input_ < 2 || input_[1] != 0) break;
    *out++ = 0xFF;
    input_ += 2;
  }
  std::memset(out, 0, 2 * sizeof reader_.bits);
  interval_bits_ = 8 * (out - interval_);
  reader_ = {interval_, 0, 0};
  refill(reader_);
}

bool HuffmanDecoder::restart() {
  while (input_ < input_end_ && *input_ == 0xFF) ++input_;
  if (input_ == input_end_ || *input_++ != JPEG_RST0 + restarts_++ % 8) return false;
  load_interval();
  std::fill(std::begin(last_dc_), std::end(last_dc_), 0);
  mcus_until_restart_ = interval_mcus_;
  return true;
}

FAST_SHIFTS bool HuffmanDecoder::decode_mcu(JBLOCKROW* blocks) {
  if (interval_mcus_) {
    if (mcus_until_restart_ == 0 && !restart()) return false;
    --mcus_until_restart_;
  }
  const bool wanted = blocks && column_ >= first_column_ && column_ < end_column_;
  if (++column_ == columns_) column_ = 0;

  BitReader reader = reader_;  // A local copy stays in registers.
  for (int i = 0; i < block_count_; ++i) {
    const Block& block = blocks_[i];
    const Entry& entry = look_up(reader, *block.dc);
    const Symbol difference = first_symbol(entry, *block.dc, reader.bits);
    if (difference.advance == kIrregular) return false;
    const unsigned dc = last_dc_[block.component] += value_of(difference, reader.bits);
    consume(reader, difference.end());
    if (wanted) {
      JCOEF* coefficients = *blocks[i];
      coefficients[0] = static_cast<JCOEF>(dc);
      if (!decode_ac<true>(reader, *block.ac, coefficients)) return false;
    } else if (!decode_ac<false>(reader, *block.ac, nullptr)) {
      return false;
    }
  }
  reader_ = reader;
  return 8 * size_t(reader.next - interval_) - reader.count <= interval_bits_;
}

}  // namespace spdl_nodes::image
