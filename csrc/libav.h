// A decoder of a libavcodec that is already loaded. Its functions are looked up at run time, so that
// one build needs no FFmpeg and serves each of its releases.
#pragma once

#include <dlfcn.h>

#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace spdl_nodes::libav {

// The library or the stream is not what this code expects. torchcodec is to decode it instead.
struct Declined {};

using Options = std::vector<std::pair<std::string, std::string>>;

// The majors of libavcodec in FFmpeg 4 to 8.
inline constexpr unsigned kOldest = 58, kNewest = 62;
inline constexpr int64_t kNoTimestamp = INT64_MIN;
inline constexpr int kEndOfFile = -0x20464F45;
inline constexpr size_t kPadding = 64;

// The first members of FFmpeg's structures, which have not moved in those releases. Only FFmpeg
// allocates them, and the defaults that it sets are checked before any is used.
struct Codec {
  const char *name, *long_name;
  int type, id;
};

struct Option {
  const char *name, *help;
  int offset;
};

struct Parameters {
  int codec_type, codec_id;
  uint32_t codec_tag;
  uint8_t* extradata;
  int extradata_size;
};

struct Packet {
  void* buffer;
  int64_t pts, dts;
  uint8_t* data;
  int size, stream_index, flags;
};

struct Frame {
  uint8_t* data[8];
  int linesize[8];
  uint8_t** extended_data;
  int width, height, nb_samples, format;
  int others[4];
  int64_t pts;
};

inline void expect(bool condition) {
  if (!condition) throw Declined();
}

template <typename Signature>
Signature* look_up(void* library, const char* name) {
  void* address = dlsym(library, name);
  expect(address);
  return reinterpret_cast<Signature*>(address);
}

#define FUNCTION(result, name, ...) \
  result (*const name)(__VA_ARGS__) = look_up<result(__VA_ARGS__)>(library, #name)

struct Functions {
  void* library;

  FUNCTION(const Codec*, avcodec_find_decoder_by_name, const char*);
  FUNCTION(void*, avcodec_alloc_context3, const Codec*);
  FUNCTION(void, avcodec_free_context, void**);
  FUNCTION(Parameters*, avcodec_parameters_alloc, void);
  FUNCTION(void, avcodec_parameters_free, Parameters**);
  FUNCTION(int, avcodec_parameters_to_context, void*, const Parameters*);
  FUNCTION(int, avcodec_open2, void*, const Codec*, void*);
  FUNCTION(int, avcodec_send_packet, void*, const Packet*);
  FUNCTION(int, avcodec_receive_frame, void*, Frame*);
  FUNCTION(void, avcodec_flush_buffers, void*);
  FUNCTION(Packet*, av_packet_alloc, void);
  FUNCTION(int, av_new_packet, Packet*, int);
  FUNCTION(void, av_packet_unref, Packet*);
  FUNCTION(void, av_packet_free, Packet**);
  FUNCTION(Frame*, av_frame_alloc, void);
  FUNCTION(void, av_frame_free, Frame**);
  FUNCTION(void*, av_mallocz, size_t);
  FUNCTION(int, av_opt_set, void*, const char*, const char*, int);
  FUNCTION(const Option*, av_opt_find, void*, const char*, const char*, int, int);
  FUNCTION(int, av_opt_get_int, void*, const char*, int, int64_t*);
  FUNCTION(const char*, av_get_pix_fmt_name, int);
};

#undef FUNCTION

// That of libavcodec, or 0 unless the layout of its structures is known.
inline unsigned known_version(void* library) {
  const auto version_of = [&](const char* name) {
    void* function = dlsym(library, name);
    return function ? reinterpret_cast<unsigned (*)()>(function)() : 0;
  };
  const unsigned version = version_of("avcodec_version"), major = version >> 16;
  // Frames and options are libavutil's. Libav, the fork, has the same majors and micros below 100.
  const bool is_paired = version_of("avutil_version") >> 16 == major - 2;
  return major >= kOldest && major <= kNewest && is_paired && (version & 255) >= 100 ? version : 0;
}

// Every method may throw Declined.
class Decoder : Functions {
 public:
  // `handle` is the dlopen handle of libavcodec, or of a library that needs it.
  Decoder(void* handle, const char* name, std::span<const uint8_t> extradata, const Options& options)
      : Decoder(handle) {
    expect(known_version(library) && extradata.size() < INT_MAX - kPadding);
    const Codec* codec = avcodec_find_decoder_by_name(name);
    expect(codec && (context_ = avcodec_alloc_context3(codec)) &&
           (parameters_ = avcodec_parameters_alloc()) && (packet_ = av_packet_alloc()) &&
           (frame_ = av_frame_alloc()));
    expect(parameters_->codec_type == -1 && packet_->pts == kNoTimestamp &&
           packet_->dts == kNoTimestamp && frame_->extended_data == frame_->data &&
           frame_->format == -1 && frame_->pts == kNoTimestamp);

    parameters_->codec_type = codec->type;
    parameters_->codec_id = codec->id;
    if (!extradata.empty()) {
      parameters_->extradata = static_cast<uint8_t*>(av_mallocz(extradata.size() + kPadding));
      expect(parameters_->extradata);
      std::memcpy(parameters_->extradata, extradata.data(), extradata.size());
      parameters_->extradata_size = int(extradata.size());
    }
    expect(avcodec_parameters_to_context(context_, parameters_) >= 0);
    for (const auto& [option, value] : options) {
      expect(av_opt_set(context_, option.c_str(), value.c_str(), 0) == 0);
    }
    expect(avcodec_open2(context_, codec, nullptr) == 0);
  }

  Decoder(const Decoder&) = delete;

  ~Decoder() {
    av_frame_free(&frame_);
    av_packet_free(&packet_);
    avcodec_parameters_free(&parameters_);
    avcodec_free_context(&context_);
  }

  void send(std::span<const uint8_t> data, int64_t pts, bool is_key) {
    expect(!data.empty() && data.size() < INT_MAX - kPadding &&
           av_new_packet(packet_, int(data.size())) == 0);
    std::memcpy(packet_->data, data.data(), data.size());
    packet_->pts = pts;
    packet_->flags = is_key;
    const int status = avcodec_send_packet(context_, packet_);
    av_packet_unref(packet_);
    expect(status == 0);
  }

  void send_end() { expect(avcodec_send_packet(context_, nullptr) == 0); }

  // Null if none is ready. The frame lasts until the next call.
  const Frame* receive() {
    const int status = avcodec_receive_frame(context_, frame_);
    if (status == -EAGAIN || status == kEndOfFile) return nullptr;
    expect(status == 0);
    return frame_;
  }

  void reset() { avcodec_flush_buffers(context_); }

  // A member of the context. FFmpeg searches hundreds of names, which is too slow for each packet.
  const int* enum_member(const char* name) const {
    const Option* option = av_opt_find(context_, name, nullptr, 0, 0);
    int64_t value;
    expect(option && option->offset > 0 && av_opt_get_int(context_, name, 0, &value) == 0);
    const int* member = reinterpret_cast<const int*>(static_cast<char*>(context_) + option->offset);
    expect(*member == value);
    return member;
  }

  using Functions::av_get_pix_fmt_name;

 private:
  // Once this has run, the destructor does too if the other constructor throws.
  explicit Decoder(void* handle) : Functions{handle} {}

  void* context_ = nullptr;
  Parameters* parameters_ = nullptr;
  Packet* packet_ = nullptr;
  Frame* frame_ = nullptr;
};

}  // namespace spdl_nodes::libav
