// The one function of both modules. spdl_nodes/io/_nv12.py has checked its arguments.
#pragma once

#include "../python_module.h"
#include "nv12.h"

namespace spdl_nodes::nv12 {

// Returns null, or what went wrong.
using Launch = const char* (*)(const Job& job, int device, uintptr_t stream);

template <Launch kLaunch>
PyObject* convert(PyObject*, PyObject* arguments) {
  Job job{};
  unsigned long long luma, chroma, out, stream;
  long long frame_stride, pitch, out_strides[4];
  int matrix, full_range, device;
  if (!PyArg_ParseTuple(arguments, "(KKLLii)(iiii)K(LLLL)(iii)ipiK", &luma, &chroma, &frame_stride,
                        &pitch, &job.bits, &job.luma_rows, &job.top, &job.left, &job.crop_height,
                        &job.crop_width, &out, &out_strides[0], &out_strides[1], &out_strides[2],
                        &out_strides[3], &job.frames, &job.height, &job.width, &matrix, &full_range,
                        &device, &stream)) {
    return nullptr;
  }
  job.luma = reinterpret_cast<const uint8_t*>(luma);
  job.chroma = reinterpret_cast<const uint8_t*>(chroma);
  job.frame_stride = frame_stride;
  job.pitch = pitch;
  job.out = reinterpret_cast<uint8_t*>(out);
  job.out_frame = out_strides[0];
  job.out_channel = out_strides[1];
  job.out_row = out_strides[2];
  job.out_column = out_strides[3];
  job.color = yuv_to_rgb(Matrix(matrix), full_range, job.bits, job.bits > 8 ? 16 - job.bits : 0);
  if (block_count(job) > INT32_MAX) {
    return PyErr_Format(PyExc_ValueError, "%d frames are too many for one call", job.frames);
  }
  const char* error = nullptr;
  if (block_count(job)) {
    PyThreadState* thread = PyEval_SaveThread();
    error = kLaunch(job, device, stream);
    PyEval_RestoreThread(thread);
  }
  if (error) return PyErr_Format(PyExc_RuntimeError, "the NV12 kernel did not start: %s", error);
  Py_RETURN_NONE;
}

}  // namespace spdl_nodes::nv12
