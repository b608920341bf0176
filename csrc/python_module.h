// What every bindings file needs of Python: references, errors, the GIL and a module's definition.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <unistd.h>

#include <exception>
#include <memory>
#include <new>

namespace spdl_nodes {

// A Python exception is already set.
struct PythonError {};

template <typename T>
T checked(T result) {
  if (!result) throw PythonError();
  return result;
}

inline void require(bool condition, const char* message) {
  if (condition) return;
  PyErr_SetString(PyExc_ValueError, message);
  throw PythonError();
}

// Releases the GIL for a scope, if the work is worth the wait to get it back.
class WithoutGil {
 public:
  explicit WithoutGil(bool is_worth = true) : state_(is_worth ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_) take_back(state_);
  }

 private:
  // At exit, Python ends a daemon thread by unwinding it from here, which would free our callers'
  // objects without the GIL. The thread sleeps instead, as it does from Python 3.14 on. Inlined in
  // a destructor, the unwinding could abort before it got to the trap.
  [[gnu::noinline]] static void take_back(PyThreadState* state) {
    struct Trap {
      bool is_set = true;
      ~Trap() {
        while (is_set) pause();
      }
    } trap;
    PyEval_RestoreThread(state);
    trap.is_set = false;
  }

  PyThreadState* state_;
};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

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

inline int add_nothing(PyObject*) { return 0; }

// For a module that keeps no state, and so suits sub-interpreters and free threading.
template <PyMethodDef* kMethods, int (*kFill)(PyObject*) = add_nothing>
PyObject* define_module(const char* name) {
  static PyModuleDef_Slot slots[] = {
      {Py_mod_exec, reinterpret_cast<void*>(kFill)},
#if PY_VERSION_HEX >= 0x030C0000
      {Py_mod_multiple_interpreters, Py_MOD_PER_INTERPRETER_GIL_SUPPORTED},
#endif
#if PY_VERSION_HEX >= 0x030D0000
      {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
      {},
  };
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, name, nullptr, 0, kMethods, slots, nullptr, nullptr, nullptr,
  };
  return PyModuleDef_Init(&definition);
}

}  // namespace spdl_nodes
