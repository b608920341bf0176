// The operations that change colours, warp or erase.
#include <algorithm>
#include <cmath>

#include "operations.h"

namespace spdl_nodes::image {
namespace {

// torch draws float32, which shows when a range is a single number.
double draw(Range range, Random& random) {
  // GCC 12 drops the rounding of two such draws that it vectorises, unless they are volatile.
  const volatile float drawn = static_cast<float>(random.uniform(range.low, range.high));
  return drawn;
}

Point middle(Size size) { return {size.width * 0.5, size.height * 0.5}; }

// In the order of the rows of magnitudes in vision/_auto_augment.py.
enum class Move {
  kIdentity, kShearX, kShearY, kTranslateX, kTranslateY, kRotate,
  kBrightness, kColor, kContrast, kSharpness, kPosterize, kSolarize, kAutocontrast, kEqualize,
};

}  // namespace

void RandomAffine::extend(Plan& plan, Random& random) const {
  const auto shift = [&](double most) { return std::nearbyint(draw({-most, most}, random)); };
  const Size size = plan.size();
  const Affine affine = {
      .angle = draw(degrees, random),
      .translation = {shift(translate.x * size.width), shift(translate.y * size.height)},
      .scale = draw(scale, random),
      .shear = {draw(shear_x, random), draw(shear_y, random)},
      .center = center.value_or(middle(size)),
  };
  plan.warp(affine.matrix(), sampling);
}

void RandomRotation::extend(Plan& plan, Random& random) const {
  plan.rotate(draw(degrees, random), center, expand, sampling);
}

void ColorJitter::extend(Plan& plan, Random& random) const {
  int order[] = {0, 1, 2, 3};
  for (int last = 3; last > 0; --last) std::swap(order[last], order[random.up_to(last)]);
  for (const int kind : order) {
    const double amount = draw(ranges[kind].value_or(Range{}), random);
    if (ranges[kind]) plan.adjust(static_cast<Adjustment>(kind), amount);
  }
}

void RandomAdjustment::extend(Plan& plan, Random& random) const {
  if (random.chance(probability)) plan.adjust(kind, amount);
}

void ConvertChannels::extend(Plan& plan, Random&) const { plan.convert_channels(from); }

void GaussianBlur::extend(Plan& plan, Random& random) const {
  plan.blur(kernel, random.uniform(sigma.low, sigma.high));
}

void AutoAugment::extend(Plan& plan, Random& random) const {
  for (int i = 0; i < count; ++i) {
    const int row = random.up_to(kMoves - 1);
    const double magnitude = magnitudes[row * bins + random.up_to(bins - 1)];
    const double signed_magnitude = random.chance(0.5) ? -magnitude : magnitude;
    const double lean = to_degrees(std::atan(signed_magnitude)), factor = 1 + signed_magnitude;
    const auto shift = [&](int side) -> double {
      return std::trunc(static_cast<float>(signed_magnitude * (shifts_by_fraction ? side : 1)));
    };
    const auto warp = [&](Affine affine) { plan.warp(affine.matrix(), sampling); };
    switch (static_cast<Move>(row)) {
      case Move::kIdentity: break;
      case Move::kShearX: warp({.shear = {lean, 0}}); break;
      case Move::kShearY: warp({.shear = {0, lean}}); break;
      case Move::kTranslateX: warp({.translation = {shift(plan.size().width), 0}}); break;
      case Move::kTranslateY: warp({.translation = {0, shift(plan.size().height)}}); break;
      case Move::kRotate: plan.rotate(signed_magnitude, std::nullopt, false, sampling); break;
      case Move::kBrightness: plan.adjust(Adjustment::kBrightness, factor); break;
      case Move::kColor: plan.adjust(Adjustment::kSaturation, factor); break;
      case Move::kContrast: plan.adjust(Adjustment::kContrast, factor); break;
      case Move::kSharpness: plan.adjust(Adjustment::kSharpness, factor); break;
      case Move::kPosterize: plan.adjust(Adjustment::kPosterize, magnitude); break;
      case Move::kSolarize: plan.adjust(Adjustment::kSolarize, 255 * magnitude); break;
      case Move::kAutocontrast: plan.adjust(Adjustment::kAutocontrast, 0); break;
      case Move::kEqualize: plan.adjust(Adjustment::kEqualize, 0); break;
    }
  }
}

void RandomErasing::extend(Plan& plan, Random& random) const {
  if (!random.chance(probability)) return;
  const Size in = plan.size();
  constexpr int kAttempts = 10;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = double(in.width) * in.height * random.uniform(scale.low, scale.high);
    const double tallness = std::exp(random.uniform(std::log(ratio.low), std::log(ratio.high)));
    const double height = std::nearbyint(std::sqrt(area * tallness));
    const double width = std::nearbyint(std::sqrt(area / tallness));
    if (!(height < in.height && width < in.width)) continue;
    const int y = random.up_to(in.height - int(height));
    const Rect rect = {random.up_to(in.width - int(width)), y, int(width), int(height)};
    if (!paint) return plan.erase(rect, fill);
    return plan.add_patch({rect, *paint, random.bits()});
  }
}

void Cutout::extend(Plan& plan, Random& random) const {
  const Size in = plan.size();
  if (side > in.width || side > in.height) {
    throw FormatError("Cutout needs " + describe(side, side) + " pixels but got " +
                      describe(in.width, in.height) + "; resize first, or cut out less");
  }
  const int y = random.up_to(in.height - side);
  plan.erase({random.up_to(in.width - side), y, side, side}, fill);
}

}  // namespace spdl_nodes::image
