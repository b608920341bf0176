#pragma once

#include "bytes.h"

namespace spdl_nodes::formats {

// Uses the processor's CRC instruction where there is one.
uint32_t crc32c(Bytes bytes);
uint32_t portable_crc32c(Bytes bytes);
bool has_crc32c_instruction();

}  // namespace spdl_nodes::formats
