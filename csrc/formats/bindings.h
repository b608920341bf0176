// What bindings.cpp needs of Python: values, buffers, the GIL and errors.
#pragma once

#include "../python_module.h"

#include <system_error>
#include <vector>

#include "bytes.h"

namespace spdl_nodes::formats::python {

inline Reference own(PyObject* object) { return Reference(checked(object)); }
inline Reference none() { return own(Py_NewRef(Py_None)); }
inline Reference integer(int64_t value) { return own(PyLong_FromLongLong(value)); }

inline Reference text(Bytes bytes, const char* errors = "surrogateescape") {
  return own(PyUnicode_DecodeUTF8(bytes.empty() ? "" : bytes.data(), bytes.size(), errors));
}

inline Reference message(Bytes bytes) { return text(bytes, "backslashreplace"); }

inline Reference copy(Bytes bytes) {
  return own(PyBytes_FromStringAndSize(bytes.data(), bytes.size()));
}

template <typename T>
Reference copy(const std::vector<T>& values) {
  return copy({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
}

template <typename... References>
Reference tuple(References... items) {
  Reference result = own(PyTuple_New(sizeof...(items)));
  Py_ssize_t i = 0;
  (PyTuple_SET_ITEM(result.get(), i++, items.release()), ...);
  return result;
}

inline void append(const Reference& list, Reference item) {
  checked(PyList_Append(list.get(), item.get()) == 0);
}

// Keeps an object's memory in place, also while the GIL is released.
class Buffer {
 public:
  explicit Buffer(PyObject* object) : object_(object) {
    checked(PyObject_GetBuffer(object, &buffer_, PyBUF_SIMPLE) == 0);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&buffer_); }

  Bytes bytes() const { return {static_cast<const char*>(buffer_.buf), size_t(buffer_.len)}; }
  // Slices the object, which gives a view if it is a memoryview.
  Reference slice(Bytes part) const {
    const Py_ssize_t start = part.data() - bytes().data();
    return own(PySequence_GetSlice(object_, start, start + part.size()));
  }

 private:
  PyObject* object_;
  Py_buffer buffer_;
};

// Whether work on `size` bytes takes longer than getting the GIL back.
inline bool is_long(uint64_t size) { return size >= 1 << 18; }

struct Arguments {
  PyObject* module;
  PyObject* const* objects;
  Py_ssize_t count;

  PyObject* operator[](Py_ssize_t i) const {
    if (i >= count) PyErr_SetString(PyExc_TypeError, "too few arguments");
    return checked(i < count ? objects[i] : nullptr);
  }
  uint64_t number(Py_ssize_t i) const {
    const uint64_t value = PyLong_AsUnsignedLongLong(own(PyNumber_Index((*this)[i])).get());
    checked(!PyErr_Occurred());
    return value;
  }
};

inline void set_format_error(const char* what) {
  const Reference errors = own(PyImport_ImportModule("spdl_nodes.io._errors"));
  const Reference type = own(PyObject_GetAttrString(errors.get(), "FormatError"));
  PyErr_SetObject(type.get(), message(what).get());
}

template <Reference (*kFunction)(Arguments)>
PyObject* translate_errors(PyObject* module, PyObject* const* objects, Py_ssize_t count) {
  try {
    try {
      return kFunction({module, objects, count}).release();
    } catch (const FormatError& error) {
      set_format_error(error.what());
    }
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

template <Reference (*kFunction)(Arguments)>
PyMethodDef method(const char* name) {
  const auto function = reinterpret_cast<void (*)()>(translate_errors<kFunction>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

}  // namespace spdl_nodes::formats::python
