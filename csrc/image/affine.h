// Affine maps. The order of the arithmetic is torchvision's and Pillow's, as it decides ties.
#pragma once

#include "image.h"

namespace spdl_nodes::image {

// Pixel (0, 0) covers the square from (0, 0) to (1, 1).
struct Point {
  double x = 0;
  double y = 0;
};

struct Matrix {
  double xx, xy, x0;
  double yx, yy, y0;

  Point operator()(Point p) const { return {xx * p.x + xy * p.y + x0, yx * p.x + yy * p.y + y0}; }
  Matrix inverse() const;
};

// The arguments of torchvision's `affine`. Angles are in degrees.
struct Affine {
  double angle = 0;  // Clockwise.
  Point translation = {};
  double scale = 1;
  Point shear = {};
  Point center = {};

  // From the result to the input.
  Matrix matrix() const;
};

// From the result to the input, for a turn anticlockwise by 0 to 360 degrees.
Matrix rotation_matrix(double angle, Point center);

double to_degrees(double radians);

}  // namespace spdl_nodes::image
