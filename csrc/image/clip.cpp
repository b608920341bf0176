#include "clip.h"

namespace spdl_nodes::image {

void decode_clip(LibavDecoder& decoder, Clip clip, const Pipeline& pipeline, uint64_t seed) {
  const Size stored = clip.orientation > 4 ? Size{clip.shown.height, clip.shown.width} : clip.shown;
  for (const std::vector<CodedFrame>& run : clip.runs) {
    int64_t latest = INT64_MIN;
    const auto take_frames = [&] {
      while (std::optional<DecodedFrame> frame = decoder.receive()) {
        if (frame->pts <= latest || frame->picture.size() != stored) throw Declined();
        latest = frame->pts;
        const auto target = clip.targets.extract(frame->pts);
        if (!target) continue;
        frame->picture.orientation = clip.orientation;
        frame->picture.shown = clip.shown;
        Output output = {target.mapped(), clip.target_size, nullptr};
        process(pipeline, frame->picture, seed, output);
      }
    };
    for (const CodedFrame& coded : run) {
      decoder.send(coded);
      take_frames();
    }
    decoder.send_end();
    take_frames();
    decoder.reset();
  }
  if (!clip.targets.empty()) throw Declined();
}

}  // namespace spdl_nodes::image
