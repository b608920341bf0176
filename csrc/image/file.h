#pragma once

#include "scratch.h"

namespace spdl_nodes::image {

// Reads a whole JPEG file. Throws ForeignFormat, having read little, for any other content, and
// std::system_error for what the operating system refuses.
Bytes read_jpeg_file(const char* path, Scratch& scratch);

}  // namespace spdl_nodes::image
