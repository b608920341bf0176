// A module with a deliberate race, which the set-up has to find before its silence counts.
#include "../../csrc/python_module.h"

namespace {

long calls;

PyObject* count_without_a_lock(PyObject*) {
  PyThreadState* state = PyEval_SaveThread();
  const long count = ++calls;
  PyEval_RestoreThread(state);
  return PyLong_FromLong(count);
}

PyMethodDef methods[] = {
    {"count", spdl_nodes::entry_point<count_without_a_lock>, METH_VARARGS, nullptr},
    {},
};

}  // namespace

PyMODINIT_FUNC PyInit__native_race() { return spdl_nodes::define_module<methods>("_native_race"); }
