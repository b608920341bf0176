// The module spdl_nodes.io._native_tables. Its stub describes the function.
#include "../python_module.h"
#include "xxh64.h"

namespace spdl_nodes::tables {
namespace {

struct Buffer : Py_buffer {
  Buffer() : Py_buffer() {}
  ~Buffer() { PyBuffer_Release(this); }
};

// A remainder by multiplication: a division would cost more than the hash.
class Remainder {
 public:
  explicit Remainder(uint64_t divisor) : divisor_(divisor), inverse_(UINT64_MAX / divisor) {}

  uint64_t of(uint64_t value) const {
    const auto quotient = static_cast<uint64_t>(static_cast<__uint128_t>(value) * inverse_ >> 64);
    const uint64_t rest = value - quotient * divisor_;  // The quotient may be one too small.
    return rest >= divisor_ ? rest - divisor_ : rest;
  }

 private:
  uint64_t divisor_, inverse_;
};

template <typename Offset>
bool hash_texts(const Buffer& data, const uint8_t* offsets, uint64_t seed, Remainder remainder,
                uint64_t* out, size_t count) {
  const auto* bytes = static_cast<const uint8_t*>(data.buf);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t start = xxh::load<Offset>(offsets + i * sizeof(Offset));
    const uint64_t stop = xxh::load<Offset>(offsets + (i + 1) * sizeof(Offset));
    if (start > stop || stop > static_cast<uint64_t>(data.len)) return false;
    out[i] = remainder.of(xxh64(bytes + start, stop - start, seed));
  }
  return true;
}

bool hash_all(const Buffer& data, const Buffer& offsets, uint64_t seed, Remainder remainder,
              uint64_t* out, size_t count) {
  const auto* ends = static_cast<const uint8_t*>(offsets.buf);
  const auto size = static_cast<size_t>(offsets.len);
  if (size == (count + 1) * 4) return hash_texts<uint32_t>(data, ends, seed, remainder, out, count);
  if (size == (count + 1) * 8) return hash_texts<uint64_t>(data, ends, seed, remainder, out, count);
  if (size || static_cast<size_t>(data.len) != count * 8) return false;
  const auto* words = static_cast<const uint8_t*>(data.buf);
  for (size_t i = 0; i < count; ++i) out[i] = remainder.of(xxh64(words + 8 * i, 8, seed));
  return true;
}

PyObject* hash_values(PyObject*, PyObject* arguments) {
  Buffer data, offsets, out;
  unsigned long long seed, buckets;
  if (!PyArg_ParseTuple(arguments, "y*y*KKw*", static_cast<Py_buffer*>(&data),
                        static_cast<Py_buffer*>(&offsets), &seed, &buckets,
                        static_cast<Py_buffer*>(&out))) {
    return nullptr;
  }
  PyThreadState* const thread = PyEval_SaveThread();
  const bool fits = buckets && hash_all(data, offsets, seed, Remainder(buckets),
                                        static_cast<uint64_t*>(out.buf), out.len / 8);
  PyEval_RestoreThread(thread);
  if (!fits) return PyErr_Format(PyExc_ValueError, "the values' offsets do not fit their bytes");
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {{"hash_values", hash_values, METH_VARARGS, nullptr}, {}};

}  // namespace
}  // namespace spdl_nodes::tables

PyMODINIT_FUNC PyInit__native_tables() {
  return spdl_nodes::define_module<spdl_nodes::tables::methods>("_native_tables");
}
