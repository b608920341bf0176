// The functions of _native_image that decode video.
#include "bindings.h"

#include "clip.h"

namespace spdl_nodes::image {
namespace {

// Pairs of strings.
Options parse_options(PyObject* tuple) {
  Options options;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    const char *name, *value;
    checked(PyArg_Parse(PyTuple_GET_ITEM(tuple, i), "(ss)", &name, &value));
    options.emplace_back(name, value);
  }
  return options;
}

// Lists of packets, each a tuple that starts with its timestamp, its keyframe flag and its bytes.
std::vector<std::vector<CodedFrame>> parse_runs(PyObject* tuple, Buffers& buffers) {
  std::vector<std::vector<CodedFrame>> runs(PyTuple_GET_SIZE(tuple));
  for (size_t i = 0; i < runs.size(); ++i) {
    const Reference run(checked(PySequence_Tuple(PyTuple_GET_ITEM(tuple, i))));
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(run.get()); ++k) {
      long long pts;
      int is_key;
      PyObject *data, *rest;
      checked(PyArg_ParseTuple(PyTuple_GET_ITEM(run.get(), k), "LpO|O", &pts, &is_key, &data, &rest));
      const Py_buffer& bytes = buffers.borrow(data, PyBUF_SIMPLE);
      runs[i].push_back({{static_cast<uint8_t*>(bytes.buf), size_t(bytes.len)}, pts, is_key != 0});
    }
  }
  return runs;
}

}  // namespace

PyObject* decode_runs(PyObject* arguments) {
  PyObject *settings, *option_pairs, *runs, *rows, *out_array;
  unsigned long long seed, library;
  const char *codec, *extradata;
  Py_ssize_t extradata_size;
  Clip clip;
  checked(PyArg_ParseTuple(arguments, "O!K(Ksy#O!)i(ii)O!O!O", &PyTuple_Type, &settings, &seed,
                           &library, &codec, &extradata, &extradata_size, &PyTuple_Type,
                           &option_pairs, &clip.orientation, &clip.shown.height, &clip.shown.width,
                           &PyTuple_Type, &runs, &PyDict_Type, &rows, &out_array));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  const Options options = parse_options(option_pairs);
  const Py_buffer& out = buffers.borrow(out_array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  require_batch(out, 0, pipeline);
  clip.runs = parse_runs(runs, buffers);
  clip.target_size = {int(out.shape[2]), int(out.shape[1])};
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(rows, &at, &key, &value);) {
    long long pts, row;
    checked(PyArg_Parse(key, "L", &pts) && PyArg_Parse(value, "L", &row));
    require(row >= 0 && row < out.shape[0], "out has no such row");
    clip.targets[pts] = static_cast<char*>(out.buf) + row * (out.len / out.shape[0]);
  }
  const std::exception_ptr failure = failure_without_gil([&] {
    const Bytes header = {reinterpret_cast<const uint8_t*>(extradata), size_t(extradata_size)};
    LibavDecoder decoder(reinterpret_cast<void*>(library), codec, header, options);
    decode_clip(decoder, std::move(clip), pipeline, seed);
  });
  return PyBool_FromLong(!failure);
}

PyObject* libav_version(PyObject* arguments) {
  unsigned long long library;
  checked(PyArg_ParseTuple(arguments, "K", &library));
  return PyLong_FromUnsignedLong(libav::known_version(reinterpret_cast<void*>(library)));
}

}  // namespace spdl_nodes::image
