// Decodes a video's packets and takes the wanted frames through a pipeline, all in one call.
#pragma once

#include <unordered_map>

#include "libav.h"
#include "pipeline.h"

namespace spdl_nodes::image {

struct Clip {
  // Each starts at a keyframe.
  std::vector<std::vector<CodedFrame>> runs;
  // Where each wanted frame goes, by its timestamp.
  std::unordered_map<int64_t, void*> targets;
  Size target_size;
  int orientation;
  Size shown;
};

// Throws Declined unless the frames come out in order, with the shown size, and none is missing.
void decode_clip(LibavDecoder& decoder, Clip clip, const Pipeline& pipeline, uint64_t seed);

}  // namespace spdl_nodes::image
