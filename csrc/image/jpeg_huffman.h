// A Huffman decoder for single-scan JPEGs, which takes the place of libjpeg's.
//
// Entropy decoding is most of a JPEG's cost, and a crop does not escape it. This decoder takes two
// symbols a step, has no branch on a symbol's length, and only counts its way through the blocks
// outside the crop. It gives up on anything irregular, which leaves the handling of damage to
// libjpeg and so keeps the pixels the same.
#pragma once

#include "jpeg_library.h"
#include "scratch.h"

namespace spdl_nodes::image {

class HuffmanDecoder {
 public:
  static bool suits(jpeg_decompress_struct& info);

  // Call after jpeg_start_decompress. Only MCU columns in [first_column, end_column) are stored.
  HuffmanDecoder(const jpeg_decompress_struct& info, int first_column, int end_column,
                 Scratch& scratch);

  // Decodes the next MCU, or returns false to give up.
  bool decode_mcu(JBLOCKROW* blocks);

  struct Table;

  // The next `count` bits of the stream, from the top of `bits` down.
  struct BitReader {
    const uint8_t* next;
    uint64_t bits;
    unsigned count;
  };

 private:
  struct Block {
    const Table* dc;
    const Table* ac;
    int component;
  };

  void load_interval();
  bool restart();

  Block blocks_[D_MAX_BLOCKS_IN_MCU];
  const int block_count_;
  const int columns_, first_column_, end_column_;
  int column_ = 0;

  const uint8_t* input_;  // Where the current restart interval ends in the file.
  const uint8_t* const input_end_;
  const unsigned interval_mcus_;
  unsigned mcus_until_restart_;
  unsigned restarts_ = 0;

  uint8_t* interval_;  // The current interval without its stuffed bytes.
  size_t interval_bits_ = 0;
  BitReader reader_ = {};
  unsigned last_dc_[MAX_COMPS_IN_SCAN] = {};
};

}  // namespace spdl_nodes::image
