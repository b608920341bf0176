// What a JPEG's markers tell without decoding it.
#pragma once

#include "image.h"

namespace spdl_nodes::image {

inline bool is_jpeg(Bytes file) {
  return file.size >= 3 && file.data[0] == 0xFF && file.data[1] == 0xD8 && file.data[2] == 0xFF;
}

struct JpegOutline {
  int orientation = 1;  // 1 to 8, from EXIF or else XMP.
  size_t end = 0;       // Just past the end-of-image marker, or the size of a cut-off file.
  size_t header_end = 0;      // Where the first scan's data starts.
  int later_markers = 0;      // Those between there and the end, other than restarts.
  bool has_metadata = false;  // Whether the header holds more than JFIF's and the codec's segments.
};

// Walks to the end-of-image marker, so that a cut-off file fails even if the crop lies above the
// cut. Throws FormatError for that, and for a file with too many scans.
JpegOutline outline_jpeg(Bytes file, bool allow_truncated);

}  // namespace spdl_nodes::image
