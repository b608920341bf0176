// A decoder of the libavcodec that torchcodec has loaded. Its functions are looked up at run time,
// so that one build needs no FFmpeg and serves each of its releases.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "picture.h"

namespace spdl_nodes::image {

// The library or the stream is not what this code expects. torchcodec is to decode it instead.
struct Declined {};

struct CodedFrame {
  Bytes data;
  int64_t pts;
  bool is_key;
};

struct DecodedFrame {
  int64_t pts;
  Picture picture;  // Without its orientation and shown size.
};

using Options = std::vector<std::pair<std::string, std::string>>;

// That of libavcodec, or 0 unless the layout of its structures is known.
unsigned known_libav_version(void* library);

// Every method may throw Declined.
class LibavDecoder {
 public:
  // `library` is the dlopen handle of libavcodec, or of a library that needs it.
  LibavDecoder(void* library, const char* codec, Bytes extradata, const Options& options);
  ~LibavDecoder();

  void send(const CodedFrame& frame);
  void send_end();
  // The frame lasts until the next call.
  std::optional<DecodedFrame> receive();
  void reset();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace spdl_nodes::image
