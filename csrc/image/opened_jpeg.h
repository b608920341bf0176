// A JPEG between the reading of its size and its decoding, for a caller who makes the plan.
#pragma once

#include "jpeg_markers.h"
#include "render.h"

namespace spdl_nodes::image {

class OpenedJpeg {
 public:
  // Throws for anything but an ordinary JPEG of at most `max_pixels`, and always in a build without
  // libjpeg-turbo. After that, Pillow would find no fault with the compressed data either.
  OpenedJpeg(const char* path, int64_t max_pixels);

  Size size() const { return size_; }
  Bytes header() const { return {file_.data, outline_.header_end}; }
  bool has_metadata() const { return outline_.has_metadata; }
  Source& source() { return *source_; }

 private:
  Scratch memory_;
  Bytes file_;
  JpegOutline outline_;
  Size size_;
  std::shared_ptr<Source> source_;  // Unlike a unique_ptr, it needs no virtual destructor.
};

}  // namespace spdl_nodes::image
