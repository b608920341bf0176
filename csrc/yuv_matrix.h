// The Y'CbCr to R'G'B' arithmetic of BT.601, BT.709 and BT.2020, for the CPU and the GPU alike.
#pragma once

#ifdef __CUDACC__
#define SPDL_NODES_ANYWHERE __host__ __device__ __forceinline__
#else
#define SPDL_NODES_ANYWHERE inline
#endif

namespace spdl_nodes {

// In the order of `MATRICES` in spdl_nodes/io/_nv12.py.
enum class Matrix { kBt601, kBt709, kBt2020 };

// With y = luma * (Y - black), u = Cb - neutral and v = Cr - neutral, in levels from 0 to 255:
//   R = y + red_v * v;  G = y + green_u * u + green_v * v;  B = y + blue_u * u.
struct YuvToRgb {
  float black, neutral, luma, red_v, green_u, green_v, blue_u;
};

// For samples of `bits` bits, each stored `shift` bits up in its word (P010 has 10 and 6).
constexpr YuvToRgb yuv_to_rgb(Matrix matrix, bool full_range, int bits = 8, int shift = 0) {
  const double red = matrix == Matrix::kBt601 ? 0.299 : matrix == Matrix::kBt709 ? 0.2126 : 0.2627;
  const double blue = matrix == Matrix::kBt601 ? 0.114 : matrix == Matrix::kBt709 ? 0.0722 : 0.0593;
  const double green = 1 - red - blue;
  const double level = 1 << (bits - 8 + shift), top = ((1 << bits) - 1) << shift;
  const double luma = 255 / (full_range ? top : 219 * level);
  const double chroma = 255 / (full_range ? top : 224 * level);
  const double red_v = 2 * (1 - red) * chroma, blue_u = 2 * (1 - blue) * chroma;
  return {
      .black = static_cast<float>(full_range ? 0 : 16 * level),
      .neutral = static_cast<float>(128 * level),
      .luma = static_cast<float>(luma),
      .red_v = static_cast<float>(red_v),
      .green_u = static_cast<float>(-blue_u * blue / green),
      .green_v = static_cast<float>(-red_v * red / green),
      .blue_u = static_cast<float>(blue_u),
  };
}

// As in FFmpeg, a chroma sample covers its cell, but above 8 bits the rows of 4:2:0 are
// interpolated. Luma row `y` takes four, which lie -1 to 2 `steps` from its own.
SPDL_NODES_ANYWHERE int chroma_row(int y, int steps, int chroma_rows) {
  const int row = y / 2 + (y % 2 ? steps : -steps);
  return row < 0 ? 0 : row < chroma_rows ? row : chroma_rows - 1;
}

// FFmpeg's bicubic filter over those four rows: Keys' with a = -0.6.
SPDL_NODES_ANYWHERE int blend_chroma(int behind, int own, int next, int beyond, int bits) {
  const int level = (279 * own + 77 * next - 27 * behind - 9 * beyond + 160) / 320;
  const int top = (1 << bits) - 1, above = level > 0 ? level : 0;
  return above < top ? above : top;
}

}  // namespace spdl_nodes
