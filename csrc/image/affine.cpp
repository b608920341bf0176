#include "affine.h"

#include <cmath>
#include <numbers>

namespace spdl_nodes::image {
namespace {

double to_radians(double degrees) { return degrees * (std::numbers::pi / 180); }

// Makes the sine and cosine of a right angle exact.
double round_to_15_places(double value) {
  return static_cast<double>(std::nearbyint(value * 1e15L)) / 1e15;
}

}  // namespace

double to_degrees(double radians) { return radians * (180 / std::numbers::pi); }

Matrix Matrix::inverse() const {
  const double area = xx * yy - xy * yx;
  return {yy / area,  -xy / area, (xy * y0 - yy * x0) / area,
          -yx / area, xx / area,  (yx * x0 - xx * y0) / area};
}

Matrix Affine::matrix() const {
  const double turn = to_radians(angle), lean = to_radians(shear.y);
  const double slope = std::tan(to_radians(shear.x));
  const double xx = std::cos(turn - lean) / std::cos(lean), xy = -(xx * slope + std::sin(turn));
  const double yx = std::sin(turn - lean) / std::cos(lean), yy = std::cos(turn) - yx * slope;
  // Turning and shearing keep areas, so only the scale divides.
  Matrix back = {yy / scale, -xy / scale, 0, -yx / scale, xx / scale, 0};
  const Point moved = {center.x + translation.x, center.y + translation.y};
  back.x0 = center.x - back.xx * moved.x - back.xy * moved.y;
  back.y0 = center.y - back.yx * moved.x - back.yy * moved.y;
  return back;
}

Matrix rotation_matrix(double angle, Point center) {
  const double cosine = round_to_15_places(std::cos(-to_radians(angle)));
  const double sine = round_to_15_places(std::sin(-to_radians(angle)));
  const Point turned = Matrix{cosine, sine, 0, -sine, cosine, 0}({-center.x, -center.y});
  return {cosine, sine, turned.x + center.x, -sine, cosine, turned.y + center.y};
}

}  // namespace spdl_nodes::image
