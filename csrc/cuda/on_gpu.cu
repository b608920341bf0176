// The module _native_cuda: the kernel, on the caller's stream.
#include "bindings.h"

namespace spdl_nodes::nv12 {
namespace {

template <typename Sample, bool kResizes>
__global__ void __launch_bounds__(kBlockThreads) nv12_to_rgb(const Job job) {
  run_thread<Sample, kResizes>(job, blockIdx.x, threadIdx.x);
}

struct OnGpu {
  template <typename Sample, bool kResizes>
  static void run(const Job& job, cudaStream_t stream) {
    nv12_to_rgb<Sample, kResizes><<<unsigned(block_count(job)), kBlockThreads, 0, stream>>>(job);
  }
};

// The caller has made `device` torch's current one, and will restore the one before. It is set
// again because a new thread has no context until some runtime binds one.
const char* launch(const Job& job, int device, uintptr_t stream) {
  if (cudaSetDevice(device) == cudaSuccess) {
    dispatch<OnGpu>(job, reinterpret_cast<cudaStream_t>(stream));
  }
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

PyMethodDef methods[] = {{"convert", convert<launch>, METH_VARARGS, nullptr}, {}};

int add_version(PyObject* module) {
  return PyModule_AddIntConstant(module, "CUDA_VERSION", CUDART_VERSION);
}

}  // namespace
}  // namespace spdl_nodes::nv12

PyMODINIT_FUNC PyInit__native_cuda() {
  using namespace spdl_nodes;
  return define_module<nv12::methods, nv12::add_version>("_native_cuda");
}
