#include "opened_jpeg.h"

#include "file.h"
#ifdef SPDL_NODES_LIBJPEG
#include "jpeg.h"
#endif

namespace spdl_nodes::image {

OpenedJpeg::OpenedJpeg([[maybe_unused]] const char* path, [[maybe_unused]] int64_t max_pixels) {
#ifdef SPDL_NODES_LIBJPEG
  file_ = read_jpeg_file(path, memory_);
  outline_ = outline_jpeg(file_, /*allow_truncated=*/false);
  const auto jpeg = std::make_shared<JpegSource>(Bytes{file_.data, outline_.end});
  size_ = checked_size(jpeg->size().width, jpeg->size().height, max_pixels, "the image");
  jpeg->require_ordinary(outline_);
  source_ = jpeg;
#else
  throw ForeignFormat();
#endif
}

}  // namespace spdl_nodes::image
