#include "libav.h"

#include <string_view>

namespace spdl_nodes::image {
namespace {

using libav::expect, libav::Frame;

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

LibavDecoder::LibavDecoder(void* library, const char* name, Bytes extradata, const Options& options)
    : decoder_(library, name, {extradata.data, extradata.size}, options),
      matrix_(decoder_.enum_member("colorspace")),
      range_(decoder_.enum_member("color_range")) {}

void LibavDecoder::send(const CodedFrame& coded) {
  decoder_.send({coded.data.data, coded.data.size}, coded.pts, coded.is_key);
  // These are the latest packet's, and so a frame's only if they never change.
  const std::pair colour(*matrix_, *range_);
  expect(colour_.value_or(colour) == colour);
  colour_ = colour;
}

std::optional<DecodedFrame> LibavDecoder::receive() {
  const Frame* frame = decoder_.receive();
  if (!frame) return std::nullopt;
  const char* format = decoder_.av_get_pix_fmt_name(frame->format);
  expect(format && colour_);
  return {{frame->pts, picture_of(*frame, format, colour_->first, colour_->second)}};
}

void LibavDecoder::reset() {
  decoder_.reset();
  colour_.reset();
}

}  // namespace spdl_nodes::image
