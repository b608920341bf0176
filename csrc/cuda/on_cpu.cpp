// The module _native_nv12: every thread of the kernel's grid, one after another.
#include "bindings.h"

namespace spdl_nodes::nv12 {
namespace {

struct OnCpu {
  // The job is a copy, so that the compiler knows that no store changes it.
  template <typename Sample, bool kResizes>
  static void run(const Job job) {
    for (int block = 0, blocks = int(block_count(job)); block < blocks; ++block) {
      for (int thread = 0; thread < kBlockThreads; ++thread) {
        run_thread<Sample, kResizes>(job, block, thread);
      }
    }
  }
};

const char* launch(const Job& job, int, uintptr_t) {
  dispatch<OnCpu>(job);
  return nullptr;
}

PyMethodDef methods[] = {{"convert", convert<launch>, METH_VARARGS, nullptr}, {}};

}  // namespace
}  // namespace spdl_nodes::nv12

PyMODINIT_FUNC PyInit__native_nv12() {
  return spdl_nodes::define_module<spdl_nodes::nv12::methods>("_native_nv12");
}
