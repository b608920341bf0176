// What bindings.cpp and video_bindings.cpp share.
#pragma once

#include "parse.h"  // First, as Python.h must be.

#include <exception>

namespace spdl_nodes::image {

std::exception_ptr failure_of(auto work) {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

std::exception_ptr failure_without_gil(auto work) {
  const WithoutGil unlocked;
  return failure_of(work);
}

inline void require_batch(const Py_buffer& out, Py_ssize_t count, const Pipeline& pipeline) {
  require(out.ndim == 4 && out.shape[0] >= count && out.shape[1] <= kMaxSide &&
              out.shape[2] <= kMaxSide && out.shape[3] == pipeline.result_channels &&
              size_t(out.shape[3] * out.itemsize) == pipeline.pixel_bytes(),
          "out does not fit the pipeline");
}

// In video_bindings.cpp.
PyObject* decode_runs(PyObject* arguments);
PyObject* libav_version(PyObject* arguments);

}  // namespace spdl_nodes::image
