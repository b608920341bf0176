// The module spdl_nodes.io._native_image. Its stub describes the functions.
#include "bindings.h"  // First, as Python.h must be.

#include <cstring>
#include <span>
#include <system_error>

#include "boxes.h"
#include "jpeg_markers.h"
#include "kernels.h"
#include "opened_jpeg.h"

namespace spdl_nodes::image {
namespace {

struct Sample {
  Input input;
  uint64_t seed;
  Output output = {};
  std::exception_ptr failure = nullptr;
};

void process_without_gil(const Pipeline& pipeline, std::vector<Sample>& samples) {
  const WithoutGil unlocked;
  for (Sample& each : samples) {
    each.failure = failure_of([&] { process(pipeline, each.input, each.seed, each.output); });
  }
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
  require_batch(out, count, pipeline);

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

PyObject* hand_over(Output& output) {
  const auto free_pixels = [](PyObject* owner) { Free()(PyCapsule_GetPointer(owner, nullptr)); };
  const Reference owner(checked(PyCapsule_New(output.data, nullptr, free_pixels)));
  return Py_BuildValue("ONii", owner.get(), PyLong_FromVoidPtr(output.owned.release()),
                       output.size.height, output.size.width);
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
  return hand_over(samples[0].output);
}

PyObject* measure_input(PyObject* arguments) {
  PyObject *settings, *object;
  checked(PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &settings, &object));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  const Input input = parse_input(object, buffers);
  Size size;
  const std::exception_ptr failure = failure_without_gil([&] { size = measure(pipeline, input); });
  return failure ? describe_failure(failure) : Py_BuildValue("ii", size.height, size.width);
}

PyObject* follow_mask(PyObject* arguments) {
  PyObject *settings, *array;
  unsigned long long seed;
  const char* fill_bytes;
  Py_ssize_t fill_size;
  checked(PyArg_ParseTuple(arguments, "O!OKy#", &PyTuple_Type, &settings, &array, &seed,
                           &fill_bytes, &fill_size));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  const View mask = std::get<View>(parse_input(array, buffers));
  require(fill_size == mask.channels, "the fill must be one pixel of the mask");
  Fill fill = {};
  std::memcpy(fill.data(), fill_bytes, fill_size);

  Output output;
  const std::exception_ptr failure = failure_without_gil([&] {
    const Plan plan = pipeline.plan(mask.size(), 1, seed).for_mask(fill);
    output.reserve(plan.size(), mask.channels);
    PixelSource source(mask);
    render_items(plan, source, mask.channels, {nullptr, 1}, Layout::kInterleaved, output.data,
                 thread_scratch());
  });
  thread_scratch().recycle();
  return failure ? describe_failure(failure) : hand_over(output);
}

PyObject* follow_boxes(PyObject* arguments) {
  PyObject *settings, *array;
  Size size;
  unsigned long long seed;
  checked(PyArg_ParseTuple(arguments, "O!O(ii)K", &PyTuple_Type, &settings, &array, &size.height,
                           &size.width, &seed));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  const Py_buffer& boxes = buffers.borrow(array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  require(size.width > 0 && size.height > 0 && boxes.itemsize == sizeof(double) &&
              boxes.len % sizeof(Box) == 0,
          "boxes must be float64 (count, 4), on an image with pixels");
  const std::exception_ptr failure = failure_of([&] {
    const Plan plan = pipeline.plan(size, 1, seed);
    for (Box& box : std::span(static_cast<Box*>(boxes.buf), boxes.len / sizeof(Box))) {
      box = move_box(box, plan);
    }
    size = plan.size();
  });
  return failure ? describe_failure(failure) : Py_BuildValue("ii", size.height, size.width);
}

const char* plain_name(const Step& step) {
  if (const auto* resize = step.as<step::Resize>()) {
    const Filter filter = resize->filter;
    return filter.interpolation == Interpolation::kBilinear && filter.antialias ? "resize" : "other";
  }
  if (step.as<step::FlipHorizontal>()) return "flip_horizontal";
  if (step.as<step::FlipVertical>()) return "flip_vertical";
  return step.as<step::Crop>() ? "crop" : "other";
}

PyObject* trace(PyObject* arguments) {
  PyObject* settings;
  Size size;
  unsigned long long seed;
  checked(PyArg_ParseTuple(arguments, "O!(ii)K", &PyTuple_Type, &settings, &size.height,
                           &size.width, &seed));
  Buffers buffers;
  const Pipeline pipeline = parse_pipeline(settings, buffers);
  require(size.width > 0 && size.height > 0, "the image is empty");
  std::optional<Plan> plan;
  const std::exception_ptr failure = failure_of([&] { plan = pipeline.plan(size, 1, seed); });
  if (failure) return describe_failure(failure);
  Reference steps(checked(PyList_New(0)));
  for (const Step& step : plan->steps()) {
    const auto* crop = step.as<step::Crop>();
    const Reference entry(checked(Py_BuildValue("siiii", plain_name(step), crop ? crop->y : 0,
                                                crop ? crop->x : 0, step.out.height,
                                                step.out.width)));
    checked(PyList_Append(steps.get(), entry.get()) == 0);
  }
  return steps.release();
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
  const Table table = parse_table(table_array, kChannels, buffers);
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
    {"decode_runs", entry_point<decode_runs>, METH_VARARGS, nullptr},
    {"libav_version", entry_point<libav_version>, METH_VARARGS, nullptr},
    {"measure", entry_point<measure_input>, METH_VARARGS, nullptr},
    {"follow_mask", entry_point<follow_mask>, METH_VARARGS, nullptr},
    {"follow_boxes", entry_point<follow_boxes>, METH_VARARGS, nullptr},
    {"trace", entry_point<trace>, METH_VARARGS, nullptr},
    {"jpeg_orientation", entry_point<jpeg_orientation>, METH_O, nullptr},
    {"open_jpeg", entry_point<open_jpeg>, METH_VARARGS, nullptr},
    {"render_steps", entry_point<render_steps>, METH_VARARGS, nullptr},
    {},
};

}  // namespace
}  // namespace spdl_nodes::image

PyMODINIT_FUNC PyInit__native_image() {
  using namespace spdl_nodes::image;
  return spdl_nodes::define_module<methods, add_constants>("_native_image");
}
