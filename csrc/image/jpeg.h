// Decodes a rectangle of a JPEG with libjpeg-turbo.
#pragma once

#include <memory>

#include "jpeg_markers.h"
#include "render.h"

namespace spdl_nodes::image {

// A reduced decode would be too far from the full one.
struct TooMuchDetail {};

// The factor (1, 2 or 4) by which decoding may shrink an image ahead of a resize that shrinks it
// `shrinkage` times.
int jpeg_reduction(double shrinkage);

class JpegSource final : public Source {
 public:
  // Reads the header. Throws ForeignFormat for a kind of JPEG that this build cannot decode.
  explicit JpegSource(Bytes file);
  ~JpegSource();

  Size size() const { return size_; }
  // Makes `read` address an image that is `factor` times smaller, rounded up. Above 1, `read` may
  // throw TooMuchDetail; it can then be called again.
  void set_reduction(int factor) { reduction_ = factor; }
  // Throws ForeignFormat unless the file is of a kind that every libjpeg-turbo decodes alike, and
  // FormatError for all the damage that would stop a full decode. `read` then throws ForeignFormat
  // if it meets damage that libjpeg works around. Rules out a reduction.
  void require_ordinary(const JpegOutline& outline);

  View read(Rect rect, Scratch& scratch) override;

 private:
  class Decompressor;

  Bytes file_;
  std::unique_ptr<Decompressor> unused_;  // The one that read the header.
  Size size_;
  int reduction_ = 1;
  bool strict_ = false;
};

}  // namespace spdl_nodes::image
