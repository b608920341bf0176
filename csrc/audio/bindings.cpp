// The module spdl_nodes.io._native_audio. Its stub describes the functions.
#include "../python_module.h"

#include <sys/mman.h>
#include <unistd.h>

#include <string_view>

#include "convert.h"
#include "flac.h"
#include "mp3.h"

namespace spdl_nodes::audio {
namespace {

struct Buffer : Py_buffer {
  Buffer(PyObject* object, int flags) { checked(PyObject_GetBuffer(object, this, flags) == 0); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }
  bool is_matrix_of(std::string_view code) const {
    return ndim == 2 && (format == code || (*format == '=' && format + 1 == code));
  }
};
constexpr int kDense = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT;

Source source_of(const Buffer& in, int64_t first) {
  const bool is_short = in.is_matrix_of("h"), is_int = in.is_matrix_of("i");
  require(is_short || is_int || in.is_matrix_of("f"), "samples must be int16, int32 or float32");
  const Type type = is_short ? Type::kInt16 : is_int ? Type::kInt32 : Type::kFloat;
  const char* data = static_cast<const char*>(in.buf);
  return {data, type, in.shape[0], first, in.shape[1], in.strides[0], in.strides[1]};
}

PyObject* convert_samples(PyObject* arguments) {
  PyObject *given, *mixing, *table, *target;
  long long source_first, up, down, first;
  checked(PyArg_ParseTuple(arguments, "OLOOLLLO", &given, &source_first, &mixing, &table, &up,
                           &down, &first, &target));
  Buffer in(given, PyBUF_RECORDS_RO), gains(mixing, kDense), weights(table, kDense);
  Buffer out(target, PyBUF_RECORDS);
  const Source source = source_of(in, source_first);
  require(out.is_matrix_of("f") && (out.shape[1] < 2 || out.strides[1] == sizeof(float)),
          "out must have dense rows of float32");
  require(gains.is_matrix_of("f") && gains.shape[0] == out.shape[0] && gains.shape[1] == in.shape[0],
          "gains must be float32, with a row for each output and a column for each input");
  constexpr long long kMaxRatio = 1 << 22, kMaxPlace = 1LL << 40;
  require(0 < up && up < kMaxRatio && 0 < down && down < kMaxRatio, "the rates are out of range");
  require(0 <= first && first < kMaxPlace && 0 <= source_first && source_first < kMaxPlace,
          "the position is out of range");
  Filter filter = {};
  if (up != down) {
    require(weights.is_matrix_of("f") && weights.shape[0] > 1 && weights.shape[1] > 0 &&
                weights.shape[1] % kTapsMultiple == 0,
            "weights must be float32, with a multiple of 8 taps");
    filter = {static_cast<float*>(weights.buf), weights.shape[1], weights.shape[0] - 1, up, down};
  }
  {
    const WithoutGil unlocked;
    for (Py_ssize_t row = 0; row < out.shape[0]; ++row) {
      auto* to = reinterpret_cast<float*>(static_cast<char*>(out.buf) + row * out.strides[0]);
      convert(source, static_cast<float*>(gains.buf) + row * in.shape[0], filter, first,
              out.shape[1], to);
    }
  }
  Py_RETURN_NONE;
}

PyObject* decode_flac(PyObject* arguments) {
  PyObject *given, *target;
  unsigned bits;
  unsigned short block_size;
  long long first;
  checked(PyArg_ParseTuple(arguments, "OIHLO", &given, &bits, &block_size, &first, &target));
  Buffer in(given, PyBUF_SIMPLE), out(target, kDense | PyBUF_WRITABLE);
  require(out.is_matrix_of("i") && out.shape[0] <= flac::kMaxChannels, "out must be int32");
  require(bits > 0 && bits <= flac::kMaxBits && first >= 0, "bits or first is out of range");
  const Bytes frames(static_cast<const uint8_t*>(in.buf), size_t(in.len));
  const flac::Stream stream = {frames, unsigned(out.shape[0]), bits, block_size};
  flac::Progress progress = {};
  {
    const WithoutGil unlocked;
    progress = flac::decode(stream, first, out.shape[1], static_cast<int32_t*>(out.buf));
  }
  return Py_BuildValue("Ln", static_cast<long long>(progress.written), Py_ssize_t(progress.offset));
}

PyObject* decode_mp3(PyObject* arguments) {
  PyObject *given, *target;
  unsigned long long library;
  checked(PyArg_ParseTuple(arguments, "KOO", &library, &given, &target));
  Buffer in(given, PyBUF_SIMPLE), out(target, kDense | PyBUF_WRITABLE);
  require(out.is_matrix_of("f") && out.shape[0] <= 2, "out must be float32, of 1 or 2 channels");
  const Bytes frames(static_cast<const uint8_t*>(in.buf), size_t(in.len));
  bool is_done = false;
  {
    const WithoutGil unlocked;
    is_done = mp3::decode(reinterpret_cast<void*>(library), frames, int(out.shape[0]), out.shape[1],
                          static_cast<float*>(out.buf));
  }
  return PyBool_FromLong(is_done);
}

PyObject* release_pages(PyObject* mapping) {
  const Buffer pages(mapping, PyBUF_SIMPLE);
  require(pages.readonly && uintptr_t(pages.buf) % sysconf(_SC_PAGESIZE) == 0,
          "expected the mapping of a whole file");
  madvise(pages.buf, size_t(pages.len), MADV_DONTNEED);
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"convert", entry_point<convert_samples>, METH_VARARGS, nullptr},
    {"decode_flac", entry_point<decode_flac>, METH_VARARGS, nullptr},
    {"decode_mp3", entry_point<decode_mp3>, METH_VARARGS, nullptr},
    {"release_pages", entry_point<release_pages>, METH_O, nullptr},
    {},
};

}  // namespace
}  // namespace spdl_nodes::audio

PyMODINIT_FUNC PyInit__native_audio() {
  return spdl_nodes::define_module<spdl_nodes::audio::methods>("_native_audio");
}
