// libjpeg's headers, and the two places where we put our own code into its decoder.
#pragma once

#include <cstdio>

// These need <cstdio> first, and go in this order.
#include <jpeglib.h>
#include <jerror.h>

namespace spdl_nodes::image {

// jpeglib.h leaves `info.entropy` and `info.idct` opaque, and few systems install the header that
// defines them. They begin like this in every release from libjpeg 6b to libjpeg-turbo 3.
inline constexpr bool kHooksAreKnown = LIBJPEG_TURBO_VERSION_NUMBER < 4000000;

struct EntropyHook {
  void (*start_pass)(j_decompress_ptr);
  // `blocks` arrive zeroed, or null when whole rows are being skipped.
  boolean (*decode_mcu)(j_decompress_ptr, JBLOCKROW* blocks);
};

using InverseDct = void (*)(j_decompress_ptr, jpeg_component_info*, JCOEFPTR, JSAMPARRAY,
                            JDIMENSION);

struct InverseDctHook {
  void (*start_pass)(j_decompress_ptr);
  InverseDct by_component[MAX_COMPONENTS];
};

// The side of a component's decoded blocks.
inline int block_side(const jpeg_component_info& component) {
#if JPEG_LIB_VERSION >= 70
  return component.DCT_h_scaled_size;
#else
  return component.DCT_scaled_size;
#endif
}

}  // namespace spdl_nodes::image
