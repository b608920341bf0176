// Reads the tuples and buffers that Python hands over. Python has checked the users' arguments.
#pragma once

#include "../python_module.h"  // First, as Python.h must be.

#include <deque>

#include "pipeline.h"

namespace spdl_nodes::image {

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

inline int checked_channels(int channels) {
  require(channels == 1 || channels == 3 || channels == 4, "channels must be 1, 3 or 4");
  return channels;
}

// The fields of ImagePipeline in io/_image_pipeline.py.
Pipeline parse_pipeline(PyObject* tuple, Buffers& buffers);
// None, or 256 items for each channel.
Table parse_table(PyObject* array, int channels, Buffers& buffers);
Input parse_input(PyObject* object, Buffers& buffers);

// In parse_operations.cpp.
Operation parse_operation(PyObject* tuple, const std::vector<Paint>& paints);
// A step whose draws Python has made.
void extend_by_step(Plan& plan, PyObject* tuple);

}  // namespace spdl_nodes::image
