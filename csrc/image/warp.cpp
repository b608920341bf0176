#include "warp.h"

#include <bit>
#include <cmath>

#include "color.h"
#include "gather.h"
#include "simd.h"

namespace spdl_nodes::image {
namespace {

// Pillow steps in 16.16 fixed point when the map turns or shears, and the numbers fit.
bool uses_fixed_point(const Matrix& matrix, Size size) {
  const auto fits = [&](double x, double y) {
    const Point point = matrix({x, y});
    return std::abs(point.x) < 32768 && std::abs(point.y) < 32768;
  };
  return (matrix.xy != 0 || matrix.yx != 0) && fits(0, 0) && fits(size.width, 0) &&
         fits(0, size.height) && fits(size.width, size.height);
}

void warp_nearest(View in, View out, const Matrix& matrix, const uint8_t* fill) {
  if (uses_fixed_point(matrix, out.size())) {
    const auto fixed = [](double value) { return int64_t(std::floor(value * 65536 + 0.5)); };
    const int64_t xx = fixed(matrix.xx), xy = fixed(matrix.xy);
    const int64_t yx = fixed(matrix.yx), yy = fixed(matrix.yy);
    const int64_t x0 = fixed(matrix.x0 + matrix.xx * 0.5 + matrix.xy * 0.5);
    const int64_t y0 = fixed(matrix.y0 + matrix.yx * 0.5 + matrix.yy * 0.5);
    return gather(out, [=](int y) {
      return [=, u0 = x0 + xy * y, v0 = y0 + yy * y](ptrdiff_t x) -> const uint8_t* {
        const uint64_t u = (u0 + xx * x) >> 16, v = (v0 + yx * x) >> 16;
        const bool inside = u < uint64_t(in.width) && v < uint64_t(in.height);
        return inside ? in.row(int(v)) + u * in.channels : fill;
      };
    });
  }
  // The rounding errors of these running sums decide ties.
  Point next_row = {matrix.x0 + matrix.xy * 0.5 + matrix.xx * 0.5,
                    matrix.y0 + matrix.yy * 0.5 + matrix.yx * 0.5};
  gather(out, [&](int) {
    const Point start = next_row;
    next_row = {start.x + matrix.xy, start.y + matrix.yy};
    return [=, next = start](ptrdiff_t) mutable -> const uint8_t* {
      const Point at = next;
      next = {at.x + matrix.xx, at.y + matrix.yx};
      const bool inside = at.x >= 0 && at.x < in.width && at.y >= 0 && at.y < in.height;
      return inside ? in.row(int(at.y)) + int(at.x) * in.channels : fill;
    };
  });
}

// A copy of an image that repeats its edges, so that no tap needs a check or reads past its end.
View with_margin(View in, int margin, Scratch& scratch) {
  const View padded =
      scratch.take_image({in.width + 2 * margin + 3, in.height + 2 * margin}, in.channels);
  for (int y = 0; y < padded.height; ++y) {
    const uint8_t* row = in.row(std::clamp(y - margin, 0, in.height - 1));
    const int end = margin + in.width;
    fill_pixels(padded.crop({0, y, margin, 1}), row);
    std::memcpy(padded.row(y) + margin * in.channels, row, in.row_bytes());
    fill_pixels(padded.crop({end, y, padded.width - end, 1}), row + in.row_bytes() - in.channels);
  }
  return padded;
}

template <typename Number>
double interpolate(const Number (&values)[2], double t) {
  return values[0] + (values[1] - values[0]) * t;
}

template <typename Number>
double interpolate(const Number (&values)[4], double t) {
  const auto [a, b, c, d] = values;
  return b + t * ((c - a) + t * ((2 * (a - b) + c - d) + t * (b - a - c + d)));
}

// In doubles, as Pillow truncates the sums: any error would show as a level.
template <int kTaps>
void warp_smooth(View in, View out, Matrix matrix, Fill fill, Scratch& scratch) {
  constexpr int kBlock = 32;
  const View padded = with_margin(in, kTaps / 2, scratch);
  vectorised([=] {
    const int channels = in.channels;
    const double width = in.width, height = in.height;
    for (int y = 0; y < out.height; ++y) {
      for (int first = 0; first < out.width; first += kBlock) {
        int columns[kBlock], rows[kBlock];  // Of the first tap, in `padded`.
        double across[kBlock], down[kBlock];
        int outside[kBlock], outside_count = 0;
        for (int i = 0; i < kBlock; ++i) {
          const Point at = matrix({first + i + 0.5, y + 0.5});
          const bool inside = (at.x >= 0) & (at.x < width) & (at.y >= 0) & (at.y < height);
          const double u = inside ? at.x - 0.5 : 0, v = inside ? at.y - 0.5 : 0;
          const double left = u < 0 ? -1.0 : u, top = v < 0 ? -1.0 : v;
          columns[i] = int(left) + 1, rows[i] = int(top) + 1;
          across[i] = u - int(left), down[i] = v - int(top);
          outside_count += outside[i] = int(inside ? 0.0 : 1.0);
        }
        const View block = out.crop({first, y, std::min(kBlock, out.width - first), 1});
        if (outside_count == kBlock) {
          fill_pixels(block, fill.data());
          continue;
        }

        uint32_t taps[kTaps][kTaps][kBlock];  // A pixel each, and whatever follows it.
        for (int i = 0; i < kBlock; ++i) {
          const uint8_t* corner = padded.row(rows[i]) + columns[i] * channels;
          for (int j = 0; j < kTaps; ++j, corner += padded.stride) {
            for (int k = 0; k < kTaps; ++k) std::memcpy(&taps[j][k][i], corner + k * channels, 4);
          }
        }
        uint32_t pixels[kBlock] = {};
        for (int c = 0; c < channels; ++c) {
          const int shift = 8 * (std::endian::native == std::endian::little ? c : 3 - c);
          for (int i = 0; i < kBlock; ++i) {
            double lines[kTaps];
            for (int j = 0; j < kTaps; ++j) {
              int levels[kTaps];
              for (int k = 0; k < kTaps; ++k) levels[k] = taps[j][k][i] >> shift & 255;
              lines[j] = interpolate(levels, across[i]);
            }
            const int level = static_cast<int>(interpolate(lines, down[i]));
            pixels[i] |= uint32_t(std::min(std::max(level, 0), 255)) << shift;
          }
        }
        const uint32_t fill_word = std::bit_cast<uint32_t>(fill);
        for (int i = 0; i < kBlock; ++i) pixels[i] = outside[i] ? fill_word : pixels[i];
        gather(block, [&](int) { return [&](ptrdiff_t x) { return &pixels[x]; }; });
      }
    }
  });
}

}  // namespace

void warp(View in, View out, const Matrix& matrix, Sampling sampling, Scratch& scratch) {
  if (sampling.interpolation == Interpolation::kNearest) {
    return warp_nearest(in, out, matrix, sampling.fill.data());
  }
  if (in.channels == 4) {  // Hidden colours must not bleed into visible ones.
    const View premultiplied = scratch.take_image(in.size(), 4);
    premultiply_alpha(in, premultiplied);
    in = premultiplied;
  }
  if (sampling.interpolation == Interpolation::kBilinear) {
    warp_smooth<2>(in, out, matrix, sampling.fill, scratch);
  } else {
    warp_smooth<4>(in, out, matrix, sampling.fill, scratch);
  }
  if (in.channels == 4) unpremultiply_alpha(out);
}

}  // namespace spdl_nodes::image
