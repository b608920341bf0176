#include "libav.h"

#include <dlfcn.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <string_view>

namespace spdl_nodes::image {
namespace {

// The majors of libavcodec in FFmpeg 4 to 8.
constexpr unsigned kOldest = 58, kNewest = 62;
constexpr int64_t kNoTimestamp = INT64_MIN;
constexpr int kEndOfFile = -0x20464F45;
constexpr size_t kPadding = 64;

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

void expect(bool condition) {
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

// The code points are those of ITU-T H.273.
spdl_nodes::Matrix matrix_of(int64_t code) {
  using enum spdl_nodes::Matrix;
  if (code == 1) return kBt709;
  if (code == 9) return kBt2020;
  expect(code == 2 || code == 5 || code == 6);
  return kBt601;
}

Picture picture_of(const Frame& frame, std::string_view format, int64_t matrix, int64_t range) {
  const auto consume = [&](std::string_view prefix) {
    const bool found = format.starts_with(prefix);
    if (found) format.remove_prefix(prefix.size());
    return found;
  };
  constexpr int kFullRange = 2;
  Picture picture = {};
  expect(consume("yuv"));
  picture.full_range = consume("j") || range == kFullRange;
  picture.matrix = matrix_of(matrix);
  picture.chroma_cell = consume("420p") ? Size{2, 2} : consume("422p") ? Size{2, 1} : Size{1, 1};
  expect(picture.chroma_cell.width == 2 || consume("444p"));
  picture.bits = consume("10le") ? 10 : consume("12le") ? 12 : 8;
  expect(format.empty());
  for (int index = 0; index < 3; ++index) {
    const Size cell = index ? picture.chroma_cell : Size{1, 1};
    picture.planes[index] = {frame.data[index], ceil_div(frame.width, cell.width),
                             ceil_div(frame.height, cell.height), picture.bits > 8 ? 2 : 1,
                             frame.linesize[index]};
  }
  return picture;
}

}  // namespace

unsigned known_libav_version(void* library) {
  const auto version_of = [&](const char* name) {
    void* function = dlsym(library, name);
    return function ? reinterpret_cast<unsigned (*)()>(function)() : 0;
  };
  const unsigned version = version_of("avcodec_version"), major = version >> 16;
  // Frames and options are libavutil's. Libav, the fork, has the same majors and micros below 100.
  const bool is_paired = version_of("avutil_version") >> 16 == major - 2;
  return major >= kOldest && major <= kNewest && is_paired && (version & 255) >= 100 ? version : 0;
}

struct LibavDecoder::State : Functions {
  void* context = nullptr;
  Parameters* parameters = nullptr;
  Packet* packet = nullptr;
  Frame* frame = nullptr;
  // Members of the context.
  const int *matrix = nullptr, *range = nullptr;
  // Their values since the last reset.
  std::optional<std::pair<int, int>> colour;

  explicit State(void* handle) : Functions{handle} {}

  ~State() {
    av_frame_free(&frame);
    av_packet_free(&packet);
    avcodec_parameters_free(&parameters);
    avcodec_free_context(&context);
  }

  // FFmpeg searches hundreds of names for an option, which is too slow for each packet.
  const int* enum_member(const char* name) const {
    const Option* option = av_opt_find(context, name, nullptr, 0, 0);
    int64_t value;
    expect(option && option->offset > 0 && av_opt_get_int(context, name, 0, &value) == 0);
    const int* member = reinterpret_cast<const int*>(static_cast<char*>(context) + option->offset);
    expect(*member == value);
    return member;
  }
};

LibavDecoder::LibavDecoder(void* library, const char* name, Bytes extradata, const Options& options)
    : state_(std::make_unique<State>(library)) {
  State& av = *state_;
  expect(known_libav_version(library) && extradata.size < INT_MAX - kPadding);
  const Codec* codec = av.avcodec_find_decoder_by_name(name);
  expect(codec && (av.context = av.avcodec_alloc_context3(codec)) &&
         (av.parameters = av.avcodec_parameters_alloc()) && (av.packet = av.av_packet_alloc()) &&
         (av.frame = av.av_frame_alloc()));
  expect(av.parameters->codec_type == -1 && av.packet->pts == kNoTimestamp &&
         av.packet->dts == kNoTimestamp && av.frame->extended_data == av.frame->data &&
         av.frame->format == -1 && av.frame->pts == kNoTimestamp);

  auto* copy = static_cast<uint8_t*>(av.av_mallocz(extradata.size + kPadding));
  expect(copy);
  std::memcpy(copy, extradata.data, extradata.size);
  av.parameters->codec_type = codec->type;
  av.parameters->codec_id = codec->id;
  av.parameters->extradata = copy;
  av.parameters->extradata_size = int(extradata.size);
  expect(av.avcodec_parameters_to_context(av.context, av.parameters) >= 0);
  for (const auto& [option, value] : options) {
    expect(av.av_opt_set(av.context, option.c_str(), value.c_str(), 0) == 0);
  }
  expect(av.avcodec_open2(av.context, codec, nullptr) == 0);
  av.matrix = av.enum_member("colorspace");
  av.range = av.enum_member("color_range");
}

LibavDecoder::~LibavDecoder() = default;

void LibavDecoder::send(const CodedFrame& coded) {
  State& av = *state_;
  expect(coded.data.size > 0 && coded.data.size < INT_MAX - kPadding &&
         av.av_new_packet(av.packet, int(coded.data.size)) == 0);
  std::memcpy(av.packet->data, coded.data.data, coded.data.size);
  av.packet->pts = coded.pts;
  av.packet->flags = coded.is_key;
  const int status = av.avcodec_send_packet(av.context, av.packet);
  av.av_packet_unref(av.packet);
  expect(status == 0);
  // These are the latest packet's, and so a frame's only if they never change.
  const std::pair colour(*av.matrix, *av.range);
  expect(av.colour.value_or(colour) == colour);
  av.colour = colour;
}

void LibavDecoder::send_end() { expect(state_->avcodec_send_packet(state_->context, nullptr) == 0); }

std::optional<DecodedFrame> LibavDecoder::receive() {
  State& av = *state_;
  const int status = av.avcodec_receive_frame(av.context, av.frame);
  if (status == -EAGAIN || status == kEndOfFile) return std::nullopt;
  const char* format = av.av_get_pix_fmt_name(av.frame->format);
  expect(status == 0 && format && av.colour);
  return {{av.frame->pts, picture_of(*av.frame, format, av.colour->first, av.colour->second)}};
}

void LibavDecoder::reset() {
  state_->avcodec_flush_buffers(state_->context);
  state_->colour.reset();
}

}  // namespace spdl_nodes::image
