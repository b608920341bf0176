// A run of MP3 frames, through libavcodec and into one array.
#pragma once

#include "bits.h"

namespace spdl_nodes::audio::mp3 {

// `frames` starts with the frame that holds only a Xing header. Writes `count` samples for each
// channel in turn. Returns false, having written anything, unless the frames after it are exactly
// that many samples of one format, and all decode. An ID3v1 tag may follow them.
bool decode(void* library, Bytes frames, int channels, int64_t count, float* out);

}  // namespace spdl_nodes::audio::mp3
