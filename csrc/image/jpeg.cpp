#include "jpeg.h"

#include <algorithm>
#include <csetjmp>
#include <cstdio>

// These two need <cstdio> first, and go in this order.
#include <jpeglib.h>
#include <jerror.h>

#include "color.h"
#include "pipeline.h"

#define STRINGIFY_TOKENS(tokens) #tokens
#define STRINGIFY(macro) STRINGIFY_TOKENS(macro)

namespace spdl_nodes::image {

const char* libjpeg_version() { return STRINGIFY(LIBJPEG_TURBO_VERSION); }

struct JpegSource::Library {
  jpeg_decompress_struct info = {};
  jpeg_error_mgr errors = {};
  std::jmp_buf on_error;
  size_t scan_bytes = 0;

  Library() {
    info.err = jpeg_std_error(&errors);
    info.client_data = this;
    errors.error_exit = [](j_common_ptr common) {
      std::longjmp(static_cast<Library*>(common->client_data)->on_error, 1);
    };
    // Warnings are damage that libjpeg works around. Pillow ignores them too.
    errors.emit_message = [](j_common_ptr, int) {};
  }
  ~Library() { jpeg_destroy_decompress(&info); }

  // Turns libjpeg's errors into exceptions. `calls` must own nothing that has a destructor.
  template <typename Calls>
  __attribute__((noinline)) void guard(Calls calls) {
    if (setjmp(on_error)) fail();
    calls();
  }

  [[noreturn]] void fail() {
    switch (errors.msg_code) {
      case JERR_OUT_OF_MEMORY:
        throw std::bad_alloc();
      case JERR_SOF_UNSUPPORTED:  // Lossless and 12-bit files: torchcodec's libjpeg may be newer.
      case JERR_BAD_PRECISION:
        throw ForeignFormat();
    }
    char message[JMSG_LENGTH_MAX];
    errors.format_message(reinterpret_cast<j_common_ptr>(&info), message);
    throw FormatError(std::string("the JPEG is damaged (") + message + "); replace or remove it");
  }

  // The columns to decode so that those of `rect` equal a full decode's.
  void widen(Rect rect, JDIMENSION& first, JDIMENSION& count) const {
    // Upsampling blends neighbouring chroma samples, and changes method if there are under three.
    // In an unfinished progressive file, smoothing looks two blocks to each side.
    const int samples = info.progressive_mode ? 3 * DCTSIZE : 3;
    const int margin = samples * info.max_h_samp_factor;
    first = std::max(rect.x - margin, 0);
    count = std::min<int>(rect.x + rect.width + margin, info.output_width) - first;
  }
};

JpegSource::JpegSource(Bytes file) : library_(std::make_unique<Library>()) {
  jpeg_decompress_struct& info = library_->info;
  library_->guard([&] {
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, file.data, file.size);
    jpeg_read_header(&info, TRUE);
  });
  // libjpeg-turbo 3 reads lossless files, but cannot crop them. They have no quantisation tables.
  const bool lossless = !info.quant_tbl_ptrs[info.comp_info[0].quant_tbl_no & 3];
  if (info.data_precision != 8 || lossless) throw ForeignFormat();
  if (info.jpeg_color_space == JCS_UNKNOWN) {
    throw FormatError("the JPEG has " + std::to_string(info.num_components) +
                      " colour components; save it as grey, RGB or CMYK");
  }
  library_->scan_bytes = info.src->bytes_in_buffer;
}

JpegSource::~JpegSource() = default;

Size JpegSource::size() const {
  return {int(library_->info.image_width), int(library_->info.image_height)};
}

int JpegSource::harmless_reduction(double shrinkage) const {
  const char* g = getenv("GAP");
  const double gap = g ? atof(g) : 4;
  int factor = 1;
  while (factor < 8 && 2 * factor * gap <= shrinkage) factor *= 2;
  return factor;
}

void JpegSource::reduce(int factor) {
  library_->info.scale_num = 1;
  library_->info.scale_denom = factor;
}

View JpegSource::read(Rect rect, Scratch& scratch) {
  jpeg_decompress_struct& info = library_->info;
  JDIMENSION first_column = 0, columns = 0;
  library_->guard([&] {
    jpeg_start_decompress(&info);
    library_->widen(rect, first_column, columns);
    jpeg_crop_scanline(&info, &first_column, &columns);
  });

  const View image = scratch.take_image({int(columns), rect.height}, info.output_components);
  JSAMPROW* rows = scratch.take<JSAMPROW>(rect.height);
  for (int y = 0; y < rect.height; ++y) rows[y] = image.row(y);
  library_->guard([&] {
    if (rect.y > 0) jpeg_skip_scanlines(&info, rect.y);
    for (int y = 0; y < rect.height;) {
      const int count = jpeg_read_scanlines(&info, rows + y, rect.height - y);
      if (count == 0) ERREXIT(&info, JERR_TOO_LITTLE_DATA);
      y += count;
    }
  });

  const View wanted = image.crop({rect.x - int(first_column), 0, rect.width, rect.height});
  if (info.out_color_space == JCS_CMYK) inverted_cmyk_to_rgba(wanted);
  return wanted;
}

}  // namespace spdl_nodes::image
