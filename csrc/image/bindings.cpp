// The module spdl_nodes.io._native_image. Its stub describes the functions.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <deque>
#include <exception>
#include <string_view>
#include <system_error>

#include "jpeg_markers.h"
#include "kernels.h"
#include "opened_jpeg.h"
#include "pipeline.h"

namespace spdl_nodes::image {
namespace {

// A Python exception is already set.
struct PythonError {};

template <typename T>
T checked(T result) {
  if (!result) throw PythonError();
  return result;
}

void require(bool condition, const char* message) {
  if (condition) return;
  PyErr_SetString(PyExc_ValueError, message);
  throw PythonError();
}

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

// Keeps borrowed memory in place while the GIL is released.
class Buffers {
 public:
  ~Buffers() {
    for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
  }
  const Py_buffer& borrow(PyObject* object, int flags) {
    Py_buffer& buffer = buffers_.emplace_back();
    checked(PyObject_GetBuffer(object, &buffer, flags) == 0);
    return buffer;
  }

 private:
  std::deque<Py_buffer> buffers_;
};

// An operation or a step is a tuple of its name and its arguments.
std::string_view name_of(PyObject* tuple) {
  return checked(PyUnicode_AsUTF8(checked(PyTuple_GetItem(tuple, 0))));
}

void parse_arguments(PyObject* tuple, const char* format, auto*... out) {
  const char* skipped_name;
  checked(PyArg_ParseTuple(tuple, format, &skipped_name, out...));
}

Operation parse_operation(PyObject* tuple) {
  const std::string_view name = name_of(tuple);
  const auto parse = [&](const char* format, auto*... out) {
    parse_arguments(tuple, format, out...);
  };
  Size size;
  int kind = 0, flag = 0;
  const auto filter = [&] { return Filter{static_cast<Interpolation>(kind), flag != 0}; };

  if (name == "resize") {
    parse("s(ii)(ip)", &size.height, &size.width, &kind, &flag);
    return Resize{size, filter()};
  }
  if (name == "resize_to_fit") {
    int short_side, max_long_side;
    parse("sii(ip)", &short_side, &max_long_side, &kind, &flag);
    return ResizeToFit{short_side, max_long_side, filter()};
  }
  if (name == "center_crop") {
    parse("s(ii)", &size.height, &size.width);
    return CenterCrop{size};
  }
  if (name == "random_crop") {
    int left, top, right, bottom;
    std::array<uint8_t, 4> fill;
    parse("s(ii)(iiii)pi(bbbb)", &size.height, &size.width, &left, &top, &right, &bottom, &flag,
          &kind, &fill[0], &fill[1], &fill[2], &fill[3]);
    const Border border = {static_cast<PaddingMode>(kind), fill};
    return RandomCrop{size, left, top, right, bottom, flag != 0, border};
  }
  if (name == "random_resized_crop") {
    double scale[2], ratio[2];
    parse("s(ii)(dd)(dd)(ip)", &size.height, &size.width, &scale[0], &scale[1], &ratio[0],
          &ratio[1], &kind, &flag);
    return RandomResizedCrop{size, scale[0], scale[1], ratio[0], ratio[1], filter()};
  }
  require(name == "random_horizontal_flip", "unknown operation");
  double probability;
  parse("sd", &probability);
  return RandomHorizontalFlip{probability};
}

Pipeline parse_pipeline(PyObject* tuple, Buffers& buffers) {
  int channels, exif, reduced_scale, allow_truncated;
  long long max_pixels;
  PyObject *operations, *table;
  checked(PyArg_ParseTuple(tuple, "ipppLO!O", &channels, &exif, &reduced_scale, &allow_truncated,
                           &max_pixels, &PyTuple_Type, &operations, &table));
  require(channels == 1 || channels == 3 || channels == 4, "channels must be 1, 3 or 4");
  Pipeline pipeline = {channels, !!exif, !!reduced_scale, !!allow_truncated, max_pixels, {}};
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(operations); ++i) {
    pipeline.operations.push_back(parse_operation(PyTuple_GET_ITEM(operations, i)));
  }
  if (table != Py_None) {
    const Py_buffer& buffer = buffers.borrow(table, PyBUF_SIMPLE);
    require(size_t(buffer.len) == 256 * channels * sizeof(float), "the table has the wrong size");
    pipeline.table = static_cast<const float*>(buffer.buf);
  }
  return pipeline;
}

Input parse_input(PyObject* object, Buffers& buffers) {
  if (PyUnicode_Check(object)) {
    PyObject* encoded = nullptr;
    checked(PyUnicode_FSConverter(object, &encoded));
    return std::string(PyBytes_AS_STRING(Reference(encoded).get()));
  }
  const Py_buffer& buffer = buffers.borrow(object, PyBUF_C_CONTIGUOUS);
  uint8_t* data = static_cast<uint8_t*>(buffer.buf);
  if (buffer.ndim != 3) return Bytes{data, size_t(buffer.len)};
  const Py_ssize_t height = buffer.shape[0], width = buffer.shape[1], channels = buffer.shape[2];
  require(buffer.itemsize == 1 && buffer.len > 0 && channels <= 4 && height <= kMaxSide &&
              width <= kMaxSide,
          "pixels must be uint8 (height, width, 1 to 4 channels)");
  return View{data, int(width), int(height), int(channels), width * channels};
}

struct Sample {
  Input input;
  uint64_t seed;
  Output output = {};
  std::exception_ptr failure = nullptr;
};

std::exception_ptr failure_of(auto work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

std::exception_ptr failure_without_gil(auto work) {
  // No guard object: at interpreter exit, taking the GIL back unwinds the thread, and that must not
  // happen in a destructor.
  PyThreadState* state = PyEval_SaveThread();
  const std::exception_ptr failure = failure_of(work);
  PyEval_RestoreThread(state);
  return failure;
}

void process_without_gil(const Pipeline& pipeline, std::vector<Sample>& samples) {
  failure_without_gil([&] {
    for (Sample& each : samples) {
      each.failure = failure_of([&] { process(pipeline, each.input, each.seed, each.output); });
    }
  });
}

PyObject* describe_failure(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const ForeignFormat&) {
    Py_RETURN_NONE;
  } catch (const std::system_error& error) {
    return PyLong_FromLong(error.code().value());
  } catch (const std::bad_alloc&) {
    return PyLong_FromLong(ENOMEM);
  } catch (const std::exception& error) {
    return PyUnicode_FromString(error.what());
  }
}

PyObject* decode_into(PyObject* arguments) {
  PyObject *settings, *inputs, *seed_array, *out_array;
  checked(PyArg_ParseTuple(arguments, "O!O!OO", &PyTuple_Type, &settings, &PyTuple_Type, &inputs,
                           &seed_array, &out_array));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  const Py_ssize_t count = PyTuple_GET_SIZE(inputs);
  const Py_buffer& seeds = buffers.borrow(seed_array, PyBUF_SIMPLE);
  const Py_buffer& out = buffers.borrow(out_array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  require(size_t(seeds.len) == count * sizeof(uint64_t), "each input needs one uint64 seed");
  require(out.ndim == 4 && out.shape[0] >= count && out.shape[1] <= kMaxSide &&
              out.shape[2] <= kMaxSide && out.shape[3] == pipeline.channels &&
              size_t(out.shape[3] * out.itemsize) == pipeline.pixel_bytes(),
          "out does not fit the pipeline");

  std::vector<Sample> samples;
  std::vector<Py_ssize_t> indices;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* input = PyTuple_GET_ITEM(inputs, i);
    if (input == Py_None) continue;
    uint64_t seed;
    std::memcpy(&seed, static_cast<const char*>(seeds.buf) + i * sizeof seed, sizeof seed);
    void* slot = static_cast<char*>(out.buf) + i * (out.len / out.shape[0]);
    const Size size = {int(out.shape[2]), int(out.shape[1])};
    samples.push_back({parse_input(input, buffers), seed, {slot, size, nullptr}});
    indices.push_back(i);
  }
  process_without_gil(pipeline, samples);

  Reference failures(checked(PyDict_New()));
  for (size_t i = 0; i < samples.size(); ++i) {
    if (!samples[i].failure) continue;
    const Reference key(checked(PyLong_FromSsize_t(indices[i])));
    const Reference value(checked(describe_failure(samples[i].failure)));
    checked(PyDict_SetItem(failures.get(), key.get(), value.get()) == 0);
  }
  return failures.release();
}

PyObject* decode(PyObject* arguments) {
  PyObject *settings, *input;
  unsigned long long seed;
  checked(PyArg_ParseTuple(arguments, "O!OK", &PyTuple_Type, &settings, &input, &seed));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  std::vector<Sample> samples;
  samples.push_back({parse_input(input, buffers), seed});
  process_without_gil(pipeline, samples);
  if (samples[0].failure) return describe_failure(samples[0].failure);

  Output& output = samples[0].output;
  const auto free_pixels = [](PyObject* owner) { Free()(PyCapsule_GetPointer(owner, nullptr)); };
  const Reference owner(checked(PyCapsule_New(output.data, nullptr, free_pixels)));
  return Py_BuildValue("ONii", owner.get(), PyLong_FromVoidPtr(output.owned.release()),
                       output.size.height, output.size.width);
}

PyObject* jpeg_orientation(PyObject* file) {
  Buffers buffers;
  const Py_buffer& buffer = buffers.borrow(file, PyBUF_SIMPLE);
  const Bytes bytes = {static_cast<const uint8_t*>(buffer.buf), size_t(buffer.len)};
  return PyLong_FromLong(outline_jpeg(bytes, true).orientation);
}

constexpr char kOpenedJpeg[] = "spdl_nodes.OpenedJpeg";

OpenedJpeg* unwrap_jpeg(PyObject* capsule) {
  return static_cast<OpenedJpeg*>(PyCapsule_GetPointer(capsule, kOpenedJpeg));
}

PyObject* open_jpeg(PyObject* arguments) {
  PyObject* encoded = nullptr;
  long long max_pixels;
  checked(PyArg_ParseTuple(arguments, "O&L", PyUnicode_FSConverter, &encoded, &max_pixels));
  const Reference path(encoded);
  const char* name = PyBytes_AS_STRING(encoded);
  std::unique_ptr<OpenedJpeg> jpeg;
  failure_without_gil([&] { jpeg = std::make_unique<OpenedJpeg>(name, max_pixels); });
  if (!jpeg) Py_RETURN_NONE;

  const auto close = [](PyObject* capsule) { delete unwrap_jpeg(capsule); };
  const Reference owner(checked(PyCapsule_New(jpeg.get(), kOpenedJpeg, close)));
  const OpenedJpeg& opened = *jpeg.release();
  const Bytes header = opened.header();
  return Py_BuildValue("Oiiy#N", owner.get(), opened.size().height, opened.size().width,
                       header.data, Py_ssize_t(header.size),
                       PyBool_FromLong(opened.has_metadata()));
}

void extend_by_step(Plan& plan, PyObject* tuple) {
  const std::string_view name = name_of(tuple);
  if (name == "crop") {
    Rect rect;
    int mode;
    std::array<uint8_t, 4> fill = {};
    parse_arguments(tuple, "siiiii(bbb)", &rect.y, &rect.x, &rect.height, &rect.width, &mode,
                    &fill[0], &fill[1], &fill[2]);
    require(rect.width > 0 && rect.height > 0, "the crop is empty");
    return plan.crop(rect, {static_cast<PaddingMode>(mode), fill});
  }
  if (name == "resize") {
    int height, width, kind, arithmetic;
    parse_arguments(tuple, "siiii", &height, &width, &kind, &arithmetic);
    require(width > 0 && height > 0, "the resized image is empty");
    const Filter filter = {static_cast<Interpolation>(kind), true,
                           static_cast<Arithmetic>(arithmetic)};
    return plan.resize(width, height, filter);
  }
  if (name == "flip_vertical") return plan.flip_vertical();
  require(name == "flip_horizontal", "unknown step");
  plan.flip_horizontal();
}

PyObject* render_steps(PyObject* arguments) {
  PyObject *input, *steps, *table_array, *out_array;
  int planar;
  checked(PyArg_ParseTuple(arguments, "OO!OpO", &input, &PyTuple_Type, &steps, &table_array,
                           &planar, &out_array));
  Buffers buffers;
  OpenedJpeg* jpeg = PyCapsule_CheckExact(input) ? checked(unwrap_jpeg(input)) : nullptr;
  const View pixels = jpeg ? View() : std::get<View>(parse_input(input, buffers));
  PixelSource decoded(pixels);
  Plan plan(jpeg ? jpeg->size() : pixels.size(), int64_t{kMaxSide} * kMaxSide);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(steps); ++i) {
    extend_by_step(plan, PyTuple_GET_ITEM(steps, i));
  }

  constexpr int kChannels = 3;
  Table table = {nullptr, 1};
  if (table_array != Py_None) {
    const Py_buffer& buffer = buffers.borrow(table_array, PyBUF_C_CONTIGUOUS);
    table = {buffer.buf, size_t(buffer.itemsize)};
    require(buffer.len == 256 * kChannels * buffer.itemsize && 8 % buffer.itemsize == 0,
            "the table has the wrong size");
  }
  require(table.items || !planar, "planes need a table");
  const Py_buffer& out = buffers.borrow(out_array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  require(size_t(out.len) == table.item_bytes * kChannels * plan.size().width * plan.size().height,
          "out does not fit the steps");

  Source& source = jpeg ? jpeg->source() : decoded;
  const Layout layout = planar ? Layout::kPlanar : Layout::kInterleaved;
  const std::exception_ptr failure = failure_without_gil(
      [&] { render_items(plan, source, kChannels, table, layout, out.buf, thread_scratch()); });
  thread_scratch().recycle();
  if (failure && !jpeg) std::rethrow_exception(failure);
  return PyBool_FromLong(!failure);
}

template <PyObject* (*kFunction)(PyObject*)>
PyObject* entry_point(PyObject*, PyObject* arguments) {
  try {
    return kFunction(arguments);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
}

int add_constants(PyObject* module) {
  const Reference version(Py_BuildValue("z", libjpeg_version()));
  const bool failed = PyModule_AddObjectRef(module, "LIBJPEG_VERSION", version.get()) < 0 ||
                      PyModule_AddStringConstant(module, "SIMD", kernels().name) < 0 ||
                      PyModule_AddIntConstant(module, "MAX_FILE_BYTES", kMaxFileBytes) < 0 ||
                      PyModule_AddIntConstant(module, "MAX_SIDE", kMaxSide) < 0;
  return failed ? -1 : 0;
}

PyMethodDef methods[] = {
    {"decode_into", entry_point<decode_into>, METH_VARARGS, nullptr},
    {"decode", entry_point<decode>, METH_VARARGS, nullptr},
    {"jpeg_orientation", entry_point<jpeg_orientation>, METH_O, nullptr},
    {"open_jpeg", entry_point<open_jpeg>, METH_VARARGS, nullptr},
    {"render_steps", entry_point<render_steps>, METH_VARARGS, nullptr},
    {},
};

PyModuleDef_Slot slots[] = {
    {Py_mod_exec, reinterpret_cast<void*>(add_constants)},
#if PY_VERSION_HEX >= 0x030C0000
    {Py_mod_multiple_interpreters, Py_MOD_PER_INTERPRETER_GIL_SUPPORTED},
#endif
#if PY_VERSION_HEX >= 0x030D0000
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native_image", nullptr, 0, methods, slots, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace spdl_nodes::image

PyMODINIT_FUNC PyInit__native_image() { return PyModuleDef_Init(&spdl_nodes::image::definition); }
