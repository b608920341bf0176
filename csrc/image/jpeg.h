// Decodes a rectangle of a JPEG with libjpeg-turbo.
#pragma once

#include <memory>

#include "render.h"

namespace spdl_nodes::image {

class JpegSource final : public Source {
 public:
  // Reads the header. Throws ForeignFormat for a kind of JPEG that this build cannot decode.
  explicit JpegSource(Bytes file);
  ~JpegSource();

  Size size() const;
  // The factor (1, 2, 4 or 8) by which decoding may shrink the image, without visible effect on a
  // resize that shrinks it `shrinkage` times.
  int harmless_reduction(double shrinkage) const;
  // Makes `read` address an image that is `factor` times smaller, rounded up.
  void reduce(int factor);

  View read(Rect rect, Scratch& scratch) override;

 private:
  struct Library;
  std::unique_ptr<Library> library_;
};

}  // namespace spdl_nodes::image
