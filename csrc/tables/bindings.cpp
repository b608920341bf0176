// The module spdl_nodes.io._native_tables. Its stub describes the functions.
#include "../python_module.h"
#include "columns.h"
#include "xxh64.h"

namespace spdl_nodes::tables {
namespace {

struct Buffer : Py_buffer {
  Buffer() : Py_buffer() {}
  ~Buffer() { PyBuffer_Release(this); }

  Py_buffer* view() { return this; }
  size_t size() const { return static_cast<size_t>(len); }
  template <typename Word>
  Word* as() const {
    return static_cast<Word*>(buf);
  }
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
  const auto* bytes = data.as<uint8_t>();
  for (size_t i = 0; i < count; ++i) {
    const uint64_t start = load<Offset>(offsets + i * sizeof(Offset));
    const uint64_t stop = load<Offset>(offsets + (i + 1) * sizeof(Offset));
    if (start > stop || stop > data.size()) return false;
    out[i] = remainder.of(xxh64(bytes + start, stop - start, seed));
  }
  return true;
}

bool hash_all(const Buffer& data, const Buffer& offsets, uint64_t seed, Remainder remainder,
              uint64_t* out, size_t count) {
  const auto* ends = offsets.as<uint8_t>();
  const size_t size = offsets.size();
  if (size == (count + 1) * 4) return hash_texts<uint32_t>(data, ends, seed, remainder, out, count);
  if (size == (count + 1) * 8) return hash_texts<uint64_t>(data, ends, seed, remainder, out, count);
  if (size || data.size() != count * 8) return false;
  const auto* words = data.as<uint8_t>();
  for (size_t i = 0; i < count; ++i) out[i] = remainder.of(xxh64(words + 8 * i, 8, seed));
  return true;
}

// Runs `work` without the GIL. It returns whether the sizes of its buffers agree.
template <typename Work>
PyObject* released(Work work) {
  bool fits;
  {
    const WithoutGil unlocked;
    fits = work();
  }
  if (!fits) return PyErr_Format(PyExc_ValueError, "an array's buffers do not fit its length");
  Py_RETURN_NONE;
}

PyObject* hash_values(PyObject*, PyObject* arguments) {
  Buffer data, offsets, out;
  unsigned long long seed, buckets;
  if (!PyArg_ParseTuple(arguments, "y*y*KKw*", data.view(), offsets.view(), &seed, &buckets,
                        out.view())) {
    return nullptr;
  }
  return released([&] {
    return buckets &&
           hash_all(data, offsets, seed, Remainder(buckets), out.as<uint64_t>(), out.size() / 8);
  });
}

PyObject* take_values(PyObject*, PyObject* arguments) {
  Buffer values, valid, order, out, out_valid;
  Py_ssize_t offset;
  if (!PyArg_ParseTuple(arguments, "y*y*ny*w*w*", values.view(), valid.view(), &offset,
                        order.view(), out.view(), out_valid.view())) {
    return nullptr;
  }
  return released([&] {
    const size_t count = order.size() / 8, width = count ? out.size() / count : 0;
    if (!count) return true;
    const uint64_t* const places = order.as<uint64_t>();
    const size_t last = *std::max_element(places, places + count);
    if (!width || offset < 0 || last >= values.size() / width) return false;
    if (valid.size()) {
      if ((offset + last) / 8 >= valid.size() || out_valid.size() * 8 < count) return false;
      gather_bits({valid.as<uint8_t>(), size_t(offset)}, places, count, out_valid.as<uint8_t>());
    }
    return with_word(width, [&](auto word) {
      gather(values.as<uint8_t>(), places, count, out.as<decltype(word)>());
    });
  });
}

PyObject* fill_values(PyObject*, PyObject* arguments) {
  Buffer values, valid, fill;
  Py_ssize_t offset;
  if (!PyArg_ParseTuple(arguments, "w*y*ny*", values.view(), valid.view(), &offset, fill.view())) {
    return nullptr;
  }
  return released([&] {
    const size_t count = fill.size() ? values.size() / fill.size() : 0;
    if (offset < 0 || offset + count > valid.size() * 8) return false;
    return with_word(fill.size(), [&](auto word) {
      using Word = decltype(word);
      const Bitmap bits{valid.as<uint8_t>(), size_t(offset)};
      fill_nulls(bits, load<Word>(fill.as<uint8_t>()), count, values.as<Word>());
    });
  });
}

PyObject* copy_runs(PyObject*, PyObject* arguments) {
  Buffer values, starts, lengths, out;
  Py_ssize_t width;
  if (!PyArg_ParseTuple(arguments, "y*ny*y*w*", values.view(), &width, starts.view(),
                        lengths.view(), out.view())) {
    return nullptr;
  }
  return released([&] {
    if (width < 1 || starts.size() != lengths.size()) return false;
    const size_t stored = values.size() / width, room = out.size() / width;
    const size_t count = starts.size() / 8;
    const uint8_t* const from = values.as<uint8_t>();
    size_t done = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t start = starts.as<uint64_t>()[i], length = lengths.as<uint64_t>()[i];
      if (start > stored || length > stored - start || length > room - done) return false;
      const uint64_t later = starts.as<uint64_t>()[std::min(i + 8, count - 1)];
      __builtin_prefetch(from + std::min<uint64_t>(later, stored) * width);
      std::memcpy(out.as<uint8_t>() + done * width, from + start * width, length * width);
      done += length;
    }
    return done == room;
  });
}

PyMethodDef methods[] = {
    {"hash_values", hash_values, METH_VARARGS, nullptr},
    {"take_values", take_values, METH_VARARGS, nullptr},
    {"fill_values", fill_values, METH_VARARGS, nullptr},
    {"copy_runs", copy_runs, METH_VARARGS, nullptr},
    {},
};

}  // namespace
}  // namespace spdl_nodes::tables

PyMODINIT_FUNC PyInit__native_tables() {
  return spdl_nodes::define_module<spdl_nodes::tables::methods>("_native_tables");
}
