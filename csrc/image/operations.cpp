#include "operations.h"

#include <algorithm>
#include <cmath>

namespace spdl_nodes::image {
namespace {

// Halves go to the even neighbour, as in Python.
int round_side(double value) {
  return static_cast<int>(std::nearbyint(std::min(value, 2.0 * kMaxSide)));
}

int64_t scale_side(int64_t side, int64_t numerator, int64_t denominator) {
  return std::max<int64_t>(1, side * numerator / denominator);
}

int centered_start(int outer, int inner) {
  return inner > outer ? -((inner - outer) / 2) : round_side((outer - inner) / 2.0);
}

Rect draw_box(const RandomResizedCrop& crop, Size in, Random& random) {
  constexpr int kAttempts = 10;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area =
        double(in.width) * in.height * random.uniform(crop.min_scale, crop.max_scale);
    const double ratio =
        std::exp(random.uniform(std::log(crop.min_ratio), std::log(crop.max_ratio)));
    const int width = round_side(std::sqrt(area * ratio));
    const int height = round_side(std::sqrt(area / ratio));
    if (width > 0 && width <= in.width && height > 0 && height <= in.height) {
      const int y = random.up_to(in.height - height);
      return {random.up_to(in.width - width), y, width, height};
    }
  }
  // The largest central box with an allowed ratio.
  const int width = std::clamp(round_side(in.height * crop.max_ratio), 1, in.width);
  const int height = std::clamp(round_side(in.width / crop.min_ratio), 1, in.height);
  return {(in.width - width) / 2, (in.height - height) / 2, width, height};
}

}  // namespace

void Resize::extend(Plan& plan, Random&) const { plan.resize(size.width, size.height, filter); }

void ResizeToFit::extend(Plan& plan, Random&) const {
  const Size in = plan.size();
  int64_t shorter = std::min(in.width, in.height), longer = std::max(in.width, in.height);
  if (short_side) {
    longer = scale_side(longer, short_side, shorter);
    shorter = short_side;
  }
  if (max_long_side && (!short_side || longer > max_long_side)) {
    shorter = scale_side(shorter, max_long_side, longer);
    longer = max_long_side;
  }
  if (in.width <= in.height) return plan.resize(shorter, longer, filter);
  plan.resize(longer, shorter, filter);
}

void CenterCrop::extend(Plan& plan, Random&) const {
  const Size in = plan.size();
  plan.crop({centered_start(in.width, size.width), centered_start(in.height, size.height),
             size.width, size.height});
}

void RandomCrop::extend(Plan& plan, Random& random) const {
  const Size padded = {plan.size().width + left + right, plan.size().height + top + bottom};
  const int spare_x = padded.width - size.width, spare_y = padded.height - size.height;
  if (!pad_if_needed && (spare_x < 0 || spare_y < 0)) {
    throw FormatError("RandomCrop needs " + describe(size.width, size.height) + " pixels but got " +
                      describe(padded.width, padded.height) +
                      "; resize first, or pass pad_if_needed=True");
  }
  // A side that is too short gains the whole shortfall at both ends.
  const auto draw = [&](int spare) { return random.up_to(std::abs(spare)) + std::min(spare, 0); };
  const int y = draw(spare_y) - top;
  const int x = draw(spare_x) - left;
  plan.crop({x, y, size.width, size.height}, border);
}

void RandomResizedCrop::extend(Plan& plan, Random& random) const {
  plan.crop(draw_box(*this, plan.size(), random));
  plan.resize(size.width, size.height, filter);
}

void RandomHorizontalFlip::extend(Plan& plan, Random& random) const {
  if (random.chance(probability)) plan.flip_horizontal();
}

void RandomVerticalFlip::extend(Plan& plan, Random& random) const {
  if (random.chance(probability)) plan.flip_vertical();
}

void Pad::extend(Plan& plan, Random&) const {
  const Size in = plan.size();
  plan.crop({-left, -top, left + in.width + right, top + in.height + bottom}, border);
}

void CenterSquare::extend(Plan& plan, Random&) const {
  const Size in = plan.size();
  const int side = std::max(1, static_cast<int>(ratio * std::min(in.width, in.height)));
  plan.crop({(in.width - side) / 2, (in.height - side) / 2, side, side});
}

void extend_plan(Plan& plan, const std::vector<Operation>& operations, uint64_t seed) {
  // Streams go by kind and ordinal, so adding one operation leaves the others' draws alone.
  uint32_t ordinals[std::variant_size_v<Operation>][kAdjustments] = {};
  int to_skip = 0;
  for (const Operation& operation : operations) {
    const auto* adjustment = std::get_if<RandomAdjustment>(&operation);
    const uint64_t kind = operation.index(), variety = adjustment ? int(adjustment->kind) : 0;
    Random random(seed, variety << 48 | kind << 32 | ordinals[kind][variety]++);
    if (to_skip > 0) {
      --to_skip;
      continue;
    }
    const auto extend = [&]<typename Kind>(const Kind& each) {
      if constexpr (std::is_same_v<Kind, RandomApply>) {
        if (!random.chance(each.probability)) to_skip = each.count;
      } else {
        each.extend(plan, random);
      }
    };
    std::visit(extend, operation);
  }
}

}  // namespace spdl_nodes::image
