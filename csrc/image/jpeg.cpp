#include "jpeg.h"

#include <algorithm>
#include <csetjmp>
#include <optional>
#include <utility>

#include "color.h"
#include "jpeg_detail.h"
#include "jpeg_huffman.h"
#include "pipeline.h"

#define STRINGIFY_TOKENS(tokens) #tokens
#define STRINGIFY(macro) STRINGIFY_TOKENS(macro)

namespace spdl_nodes::image {
namespace {

// Together these hold a reduced decode's mean error under one level; see docs/images.md.
// There is no 1/8, as libjpeg would then drop the coefficients that tell the detail.
constexpr double kShrinkageForHalf = 6, kShrinkageForQuarter = 16;
constexpr double kMaxDetail = 12;

struct HuffmanDecoderGaveUp {};

}  // namespace

const char* libjpeg_version() { return STRINGIFY(LIBJPEG_TURBO_VERSION); }

int jpeg_reduction(double shrinkage) {
  if (!kHooksAreKnown || shrinkage < kShrinkageForHalf) return 1;
  return shrinkage < kShrinkageForQuarter ? 2 : 4;
}

// One pass of libjpeg over a file.
class JpegSource::Decompressor {
 public:
  explicit Decompressor(Bytes file) {
    info_.err = jpeg_std_error(&errors_);
    info_.client_data = this;
    errors_.error_exit = [](j_common_ptr info) { std::longjmp(owner(info).escape_, kError); };
    // Warnings are damage that libjpeg works around. Pillow ignores them too.
    errors_.emit_message = [](j_common_ptr info, int level) { owner(info).warned_ |= level < 0; };
    guard([&] {
      jpeg_create_decompress(&info_);
      jpeg_mem_src(&info_, file.data, file.size);
      jpeg_read_header(&info_, TRUE);
    });
    // libjpeg-turbo 3 reads lossless files but cannot crop them. They have no quantisation table.
    const bool lossless = !info_.quant_tbl_ptrs[info_.comp_info[0].quant_tbl_no % NUM_QUANT_TBLS];
    if (info_.data_precision != 8 || lossless) throw ForeignFormat();
    if (info_.jpeg_color_space == JCS_UNKNOWN) {
      throw FormatError("the JPEG has " + std::to_string(info_.num_components) +
                        " colour components; save it as grey, RGB or CMYK");
    }
  }

  Size size() const { return {int(info_.image_width), int(info_.image_height)}; }

  bool warned() const { return warned_; }

  bool is_ordinary(const JpegOutline& outline) {
    if (info_.arith_code || (info_.num_components != 1 && info_.num_components != 3)) return false;
    // This reads a file of several scans to its end. What follows a single scan stays unread.
    start(1);
    if (outline.later_markers && !jpeg_input_complete(&info_)) return false;
    // Releases differ in how they make up for a progressive file's missing scans.
    for (int i = 0; info_.progressive_mode && i < info_.num_components; ++i) {
      if (std::ranges::count(info_.coef_bits[i], 0) != DCTSIZE2) return false;
    }
    return !warned_;
  }

  View decode(Rect rect, int reduction, bool own_huffman, Scratch& scratch) {
    start(reduction);
    const int first_column = choose_columns(rect);
    if (own_huffman && HuffmanDecoder::suits(info_)) {
      hook_huffman(first_column, DCTSIZE / reduction, scratch);
    }
    if (reduction > 1) hook_detail_meters();

    const View image =
        scratch.take_image({int(info_.output_width), rect.height}, info_.output_components);
    if (rect.y > 0) guard([&] { jpeg_skip_scanlines(&info_, rect.y); });
    for (int y = 0; y < rect.height;) {
      y += read_rows(image, y);
      if (reduction > 1) check_detail(double(y) / rect.height);
    }
    const View wanted = image.crop({rect.x - first_column, 0, rect.width, rect.height});
    if (info_.out_color_space == JCS_CMYK) inverted_cmyk_to_rgba(wanted);
    return wanted;
  }

 private:
  enum Escape { kError = 1, kGaveUp };

  struct Info : jpeg_decompress_struct {
    ~Info() { jpeg_destroy_decompress(this); }
  };

  static Decompressor& owner(auto* info) { return *static_cast<Decompressor*>(info->client_data); }

  // Exceptions cannot cross libjpeg's frames, so they start here. `calls` must own nothing that has
  // a destructor.
  __attribute__((noinline)) void guard(auto calls) {
    switch (setjmp(escape_)) {
      case kError: throw_error();
      case kGaveUp: throw HuffmanDecoderGaveUp();
    }
    calls();
  }

  [[noreturn]] void throw_error() {
    switch (errors_.msg_code) {
      case JERR_OUT_OF_MEMORY:
        throw std::bad_alloc();
      case JERR_SOF_UNSUPPORTED:  // torchcodec's libjpeg may be newer.
      case JERR_BAD_PRECISION:
        throw ForeignFormat();
    }
    char message[JMSG_LENGTH_MAX];
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info_), message);
    throw FormatError(std::string("the JPEG is damaged (") + message + "); replace or remove it");
  }

  void start(int reduction) {
    if (std::exchange(started_, true)) return;
    info_.scale_num = 1;
    info_.scale_denom = reduction;
    guard([&] { jpeg_start_decompress(&info_); });
  }

  // Asks for enough columns that those of `rect` equal a full decode's. Returns the first.
  int choose_columns(Rect rect) {
    // Upsampling blends neighbouring chroma samples, and changes method if there are under three.
    // In an unfinished progressive file, smoothing looks two blocks to each side.
    const int margin = (info_.progressive_mode ? 3 * DCTSIZE : 3) * info_.max_h_samp_factor;
    JDIMENSION first = std::max(rect.x - margin, 0);
    guard([&] {
      JDIMENSION count = std::min<int>(rect.x + rect.width + margin, info_.output_width) - first;
      jpeg_crop_scanline(&info_, &first, &count);
    });
    return first;
  }

  // Reads some of the rows from `y` on, and returns how many.
  int read_rows(View image, int y) {
    JSAMPROW rows[2 * DCTSIZE];
    const int wanted = std::min<int>(std::size(rows), image.height - y);
    for (int i = 0; i < wanted; ++i) rows[i] = image.row(y + i);
    int count = 0;
    guard([&] {
      count = jpeg_read_scanlines(&info_, rows, wanted);
      if (count == 0) ERREXIT(&info_, JERR_TOO_LITTLE_DATA);
    });
    return count;
  }

  void hook_huffman(int first_column, int block_width, Scratch& scratch) {
    const int mcu_width = block_width * (info_.num_components == 1 ? 1 : info_.max_h_samp_factor);
    const int end_column = first_column + info_.output_width;
    huffman_.emplace(info_, first_column / mcu_width, ceil_div(end_column, mcu_width), scratch);
    auto& hook = *reinterpret_cast<EntropyHook*>(info_.entropy);
    hook.decode_mcu = [](j_decompress_ptr info, JBLOCKROW* blocks) -> boolean {
      if (!owner(info).huffman_->decode_mcu(blocks)) std::longjmp(owner(info).escape_, kGaveUp);
      return TRUE;
    };
  }

  // The verdict is due at the end, but a picture that starts far over the limit is not worth
  // waiting for.
  void check_detail(double fraction_done) const {
    double detail = 0;
    for (const DetailMeter& meter : meters_) detail += meter.detail();
    if (detail * fraction_done > kMaxDetail * std::min(fraction_done + 0.2, 1.0)) {
      throw TooMuchDetail();
    }
  }

  void hook_detail_meters() {
    auto& hook = *reinterpret_cast<InverseDctHook*>(info_.idct);
    for (int i = 0; i < info_.num_components; ++i) {
      meters_.emplace_back(info_.comp_info[i]);
      inverse_dcts_[i] = hook.by_component[i];
      hook.by_component[i] = [](j_decompress_ptr info, jpeg_component_info* component,
                                JCOEFPTR block, JSAMPARRAY out, JDIMENSION column) {
        Decompressor& self = owner(info);
        const int index = component->component_index;
        self.meters_[index].observe(block, column / block_side(*component));
        self.inverse_dcts_[index](info, component, block, out, column);
      };
    }
  }

  jpeg_error_mgr errors_ = {};
  Info info_ = {};
  std::jmp_buf escape_;
  bool started_ = false, warned_ = false;
  std::optional<HuffmanDecoder> huffman_;
  std::vector<DetailMeter> meters_;
  InverseDct inverse_dcts_[MAX_COMPONENTS] = {};
};

JpegSource::JpegSource(Bytes file)
    : file_(file), unused_(std::make_unique<Decompressor>(file)), size_(unused_->size()) {}

JpegSource::~JpegSource() = default;

void JpegSource::require_ordinary(const JpegOutline& outline) {
  if (!unused_->is_ordinary(outline)) throw ForeignFormat();
  strict_ = true;
}

View JpegSource::read(Rect rect, Scratch& scratch) {
  const auto decode = [&](bool own_huffman) {
    const auto pass = unused_ ? std::move(unused_) : std::make_unique<Decompressor>(file_);
    const View pixels = pass->decode(rect, reduction_, own_huffman, scratch);
    if (strict_ && pass->warned()) throw ForeignFormat();
    return pixels;
  };
  try {
    return decode(/*own_huffman=*/true);
  } catch (const HuffmanDecoderGaveUp&) {
    return decode(/*own_huffman=*/false);
  }
}

}  // namespace spdl_nodes::image
