// libavcodec's video decoders, giving pictures.
#pragma once

#include <optional>
#include <utility>

#include "../libav.h"
#include "picture.h"

namespace spdl_nodes::image {

using libav::Declined, libav::Options;

struct CodedFrame {
  Bytes data;
  int64_t pts;
  bool is_key;
};

struct DecodedFrame {
  int64_t pts;
  Picture picture;  // Without its orientation and shown size.
};

// Every method may throw Declined.
class LibavDecoder {
 public:
  LibavDecoder(void* library, const char* codec, Bytes extradata, const Options& options);

  void send(const CodedFrame& frame);
  void send_end() { decoder_.send_end(); }
  // The frame lasts until the next call.
  std::optional<DecodedFrame> receive();
  void reset();

 private:
  libav::Decoder decoder_;
  const int *matrix_, *range_;
  // Their values since the last reset.
  std::optional<std::pair<int, int>> colour_;
};

}  // namespace spdl_nodes::image
