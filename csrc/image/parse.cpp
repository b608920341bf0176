#include "parse.h"

#include <bit>
#include <string_view>

namespace spdl_nodes::image {
namespace {

Paint parse_paint(PyObject* array, const Pipeline& pipeline, Buffers& buffers) {
  const Py_buffer& buffer = buffers.borrow(array, PyBUF_C_CONTIGUOUS);
  const size_t count = buffer.len / pipeline.pixel_bytes(), item_bytes = pipeline.table.item_bytes;
  require((item_bytes == 2 || item_bytes == 4) && std::has_single_bit(count) && count <= 1 << 16,
          "the paint does not fit the table");
  return {buffer.buf, int(count)};
}

View parse_plane(PyObject* array, int bits, Buffers& buffers) {
  const Py_buffer& plane = buffers.borrow(array, PyBUF_STRIDES);
  require(plane.ndim == 2 && plane.len > 0 && plane.shape[0] <= kMaxSide &&
              plane.shape[1] <= kMaxSide && plane.itemsize == (bits > 8 ? 2 : 1) &&
              (plane.strides[1] == plane.itemsize || plane.shape[1] == 1),
          "a plane must be uint8 or uint16 (height, width), with contiguous rows");
  return {static_cast<uint8_t*>(plane.buf), int(plane.shape[1]), int(plane.shape[0]),
          int(plane.itemsize), plane.strides[0]};
}

// The fields of Picture in io/_picture.py.
Picture parse_picture(PyObject* tuple, Buffers& buffers) {
  Picture picture;
  PyObject* planes[3];
  const char* matrix_name;
  int full_range;
  checked(PyArg_ParseTuple(tuple, "(OOO)ispi(ii)", &planes[0], &planes[1], &planes[2], &picture.bits,
                           &matrix_name, &full_range, &picture.orientation, &picture.shown.height,
                           &picture.shown.width));
  require(picture.bits >= 8 && picture.bits <= 16, "a sample must have 8 to 16 bits");
  require(picture.shown.width > 0 && picture.shown.height > 0, "the picture is empty");
  const std::string_view matrix = matrix_name;
  using enum spdl_nodes::Matrix;
  require(matrix == "bt601" || matrix == "bt709" || matrix == "bt2020", "unknown matrix");
  picture.matrix = matrix == "bt601" ? kBt601 : matrix == "bt709" ? kBt709 : kBt2020;
  picture.full_range = full_range;
  for (int i = 0; i < 3; ++i) picture.planes[i] = parse_plane(planes[i], picture.bits, buffers);

  const Size luma = picture.size(), chroma = picture.planes[1].size();
  const Size cell = {chroma.width < luma.width ? 2 : 1, chroma.height < luma.height ? 2 : 1};
  require(chroma == picture.planes[2].size() && chroma.width == ceil_div(luma.width, cell.width) &&
              chroma.height == ceil_div(luma.height, cell.height),
          "the chroma planes must have the luma's size, or half of it");
  picture.chroma_cell = cell;
  return picture;
}

}  // namespace

Table parse_table(PyObject* array, int channels, Buffers& buffers) {
  if (array == Py_None) return {nullptr, 1};
  const Py_buffer& buffer = buffers.borrow(array, PyBUF_C_CONTIGUOUS);
  require(buffer.len == 256 * channels * buffer.itemsize && 8 % buffer.itemsize == 0,
          "the table has the wrong size");
  return {buffer.buf, size_t(buffer.itemsize)};
}

Pipeline parse_pipeline(PyObject* tuple, Buffers& buffers) {
  int decoded_channels;  // Only Python's decoders need it.
  int exif, reduced_scale, allow_truncated, channels;
  long long max_pixels;
  PyObject *operations, *table, *paint_arrays;
  checked(PyArg_ParseTuple(tuple, "ipppLO!iOO!", &decoded_channels, &exif, &reduced_scale,
                           &allow_truncated, &max_pixels, &PyTuple_Type, &operations, &channels,
                           &table, &PyTuple_Type, &paint_arrays));
  Pipeline pipeline = {!!exif, !!reduced_scale, !!allow_truncated, max_pixels, {}};
  pipeline.result_channels = checked_channels(channels);
  pipeline.table = parse_table(table, channels, buffers);
  std::vector<Paint> paints;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(paint_arrays); ++i) {
    paints.push_back(parse_paint(PyTuple_GET_ITEM(paint_arrays, i), pipeline, buffers));
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(operations); ++i) {
    pipeline.operations.push_back(parse_operation(PyTuple_GET_ITEM(operations, i), paints));
  }
  return pipeline;
}

Input parse_input(PyObject* object, Buffers& buffers) {
  if (PyUnicode_Check(object)) {
    PyObject* encoded = nullptr;
    checked(PyUnicode_FSConverter(object, &encoded));
    return std::string(PyBytes_AS_STRING(Reference(encoded).get()));
  }
  if (PyTuple_Check(object)) return parse_picture(object, buffers);
  const Py_buffer& buffer = buffers.borrow(object, PyBUF_C_CONTIGUOUS);
  uint8_t* data = static_cast<uint8_t*>(buffer.buf);
  if (buffer.ndim != 3) return Bytes{data, size_t(buffer.len)};
  const Py_ssize_t height = buffer.shape[0], width = buffer.shape[1], channels = buffer.shape[2];
  require(buffer.itemsize == 1 && buffer.len > 0 && channels <= 4 && height <= kMaxSide &&
              width <= kMaxSide,
          "pixels must be uint8 (height, width, 1 to 4 channels)");
  return View{data, int(width), int(height), int(channels), width * channels};
}

}  // namespace spdl_nodes::image
