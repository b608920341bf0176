// Measures the fine detail that reduced-scale decoding throws away.
//
// The error of a reduced decode depends on the picture: tenths of a level on photos, several
// levels on text, whose ringing is clipped in one decode and averaged in the other. It grows with
// the variation inside the 8x8 blocks, which their coefficients give for free.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "jpeg_library.h"

namespace spdl_nodes::image {

// Watches the blocks of one component, which arrive row by row.
class DetailMeter {
 public:
  explicit DetailMeter(const jpeg_component_info& component)
      : quantization_(component.quant_table),
        is_chroma_(component.component_index > 0),
        last_dc_(component.width_in_blocks + 1) {}

  void observe(const JCOEF* block, size_t column) {
    // One block in eight, by the golden ratio, so that no regular pattern can hide in between.
    if (phase_ < UINT32_MAX / 8 && quantization_) {
      total_ += deviation(block) + (is_chroma_ ? kStepWeight * steps(block, column) : 0);
      ++blocks_;
    }
    phase_ += 0x9E3779B9;
    last_dc_[column + 1] = block[0];
  }

  // The mean over the blocks so far, in levels.
  double detail() const { return blocks_ ? total_ / blocks_ : 0; }

 private:
  // A full decode also smooths chroma across the blocks' edges. The weight is measured.
  static constexpr double kStepWeight = 0.04;

  // The standard deviation of the block's pixels.
  double deviation(const JCOEF* block) const {
    int energy = 0;
    for (int i = 1; i < DCTSIZE2; ++i) {
      const int magnitude = std::min(std::abs(block[i] * quantization_->quantval[i]), 4096);
      energy += magnitude * magnitude;
    }
    return std::sqrt(double(energy) / DCTSIZE2);
  }

  // How far the block's mean is from those of the blocks to its left and above it.
  double steps(const JCOEF* block, size_t column) const {
    const int left = last_dc_[column], above = last_dc_[column + 1];
    const double both = std::abs(block[0] - left) + std::abs(block[0] - above);
    return both * quantization_->quantval[0] / DCTSIZE;
  }

  const JQUANT_TBL* quantization_;  // Null if the file ends before the component's first scan.
  bool is_chroma_;
  std::vector<JCOEF> last_dc_;
  uint32_t phase_ = 0;
  int64_t blocks_ = 0;
  double total_ = 0;
};

}  // namespace spdl_nodes::image
