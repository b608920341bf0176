// The module spdl_nodes.io._native_formats. Its stub describes the functions.
#include "bindings.h"

#include <sys/mman.h>

#include <optional>

#include "crc32c.h"
#include "example.h"
#include "npy.h"
#include "tar.h"
#include "tar_index.h"
#include "tfrecord.h"
#include "wav.h"
#include "zip.h"

namespace spdl_nodes::formats::python {
namespace {

// How much one call takes from an archive in memory, so that iterating stays lazy.
constexpr Py_ssize_t kBatchItems = 256;
constexpr uint64_t kBatchBytes = 1 << 22;

Reference damage(const std::string& what) { return what.empty() ? none() : message(what); }

// Builds an index of a buffer, or of the file with that descriptor.
template <typename Index>
Index index_of(Arguments arguments, Index (*build)(Source&)) {
  std::optional<Buffer> buffer;
  if (!PyLong_Check(arguments[0])) buffer.emplace(arguments[0]);
  Source source = buffer ? Source(buffer->bytes()) : Source(int(arguments.number(0)));
  const WithoutGil unlocked(is_long(source.size()));
  return build(source);
}

Reference tar_index(Arguments arguments) {
  const tar::Index index = index_of(arguments, tar::build_index);
  Reference unreadable = own(PyList_New(0));
  for (const tar::Unreadable& each : index.unreadable) {
    append(unreadable, tuple(text(each.name), each.link ? text(*each.link) : none(),
                             integer(each.offset), integer(each.place)));
  }
  return tuple(copy(index.names.bytes), copy(index.names.offsets), copy(index.offsets),
               copy(index.sizes), copy(index.ends), std::move(unreadable), damage(index.damage));
}

// Streams get copies and resume offsets; whole archives get views.
template <bool kStream>
Reference tar_members(Arguments arguments) {
  const Buffer buffer(arguments[0]);
  uint64_t at = arguments.number(1);
  const uint64_t base = kStream ? arguments.number(2) : 0;
  const bool last = !kStream || arguments.number(3);
  Reference members = own(PyList_New(0)), begun = none();
  const char* stop = "more";
  tar::Entry entry;
  try {
    while (PyList_GET_SIZE(members.get()) < kBatchItems) {
      const Bytes rest = buffer.bytes().substr(at);
      const tar::Found found = tar::read_entry(rest, base + at, last, entry);
      if (found != tar::Found::kEntry) {
        stop = found == tar::Found::kEnd ? "end" : "header";
        break;
      }
      const bool is_file = entry.kind == tar::Kind::kFile;
      const bool is_sparse = entry.kind == tar::Kind::kSparse, is_cut = entry.end > rest.size();
      if (is_cut && last) tar::fail_cut_off(entry, base + at);
      if (is_cut || is_sparse || entry.is_link()) {
        stop = entry.is_link() ? "link" : is_sparse ? "sparse" : "data";
        begun = tuple(text(entry.name), integer(is_file), integer(at + entry.start),
                      integer(entry.size), integer(at + entry.end));
        break;
      }
      at += entry.end;
      if (!is_file) continue;
      // The next header is a cache miss, which can pass while this member's objects are made.
      for (uint64_t i = entry.end; i < std::min(entry.end + tar::kBlock, rest.size()); i += 64) {
        __builtin_prefetch(rest.data() + i);
      }
      const Bytes data = rest.substr(entry.start, entry.size);
      append(members, kStream ? tuple(text(entry.name), copy(data), integer(base + at))
                              : tuple(text(entry.name), buffer.slice(data)));
    }
  } catch (const FormatError&) {
    if (!PyList_GET_SIZE(members.get())) throw;  // Otherwise the next call will.
  }
  return tuple(std::move(members), integer(at), text(stop), std::move(begun));
}

Reference tfrecord_index(Arguments arguments) {
  const tfrecord::Index index = index_of(arguments, tfrecord::build_index);
  return tuple(copy(index.offsets), copy(index.sizes), damage(index.damage));
}

Reference tfrecord_size(Arguments arguments) {
  return integer(tfrecord::read_size(Buffer(arguments[0]).bytes(), arguments.number(1)));
}

Reference tfrecord_check(Arguments arguments) {
  const Buffer data(arguments[0]), trailer(arguments[1]);
  const uint64_t offset = arguments.number(2);
  {
    const WithoutGil unlocked(is_long(data.bytes().size()));
    tfrecord::check_data(data.bytes(), trailer.bytes(), offset);
  }
  return none();
}

template <bool kStream>
Reference tfrecords(Arguments arguments) {
  using tfrecord::kHeaderBytes, tfrecord::kTrailerBytes;
  const Buffer buffer(arguments[0]);
  const Bytes bytes = buffer.bytes();
  uint64_t at = arguments.number(1);
  const uint64_t base = arguments.number(2), batch_end = at + kBatchBytes;
  std::vector<Bytes> found;
  try {
    // A stream's block is checked sooner than the GIL could be won back.
    const WithoutGil unlocked(!kStream && is_long(bytes.substr(at).size()));
    while (at < batch_end && holds(bytes, at, kHeaderBytes)) {
      const uint64_t size = tfrecord::read_size(bytes.substr(at), base + at);
      if (!holds(bytes, at + kHeaderBytes, size + kTrailerBytes)) break;
      const Bytes data = bytes.substr(at + kHeaderBytes, size);
      tfrecord::check_data(data, bytes.substr(at + kHeaderBytes + size), base + at);
      found.push_back(data);
      at += kHeaderBytes + size + kTrailerBytes;
    }
  } catch (const FormatError&) {
    if (found.empty()) throw;  // Otherwise the next call will.
  }
  Reference records = own(PyList_New(0));
  for (const Bytes data : found) {
    const uint64_t end = base + (data.data() - bytes.data()) + data.size() + kTrailerBytes;
    append(records, kStream ? tuple(copy(data), integer(end)) : buffer.slice(data));
  }
  return tuple(std::move(records), integer(at));
}

Reference example_features(Arguments arguments) {
  const Buffer buffer(arguments[0]);
  Reference features = own(PyList_New(0));
  for (const example::Feature& feature : example::parse(buffer.bytes())) {
    const bool numeric = feature.kind > example::Kind::kBytes;
    const std::string& numbers = feature.numbers;
    Reference values = own(numeric ? PyByteArray_FromStringAndSize(numbers.data(), numbers.size())
                                   : PyList_New(0));
    for (const Bytes string : feature.strings) append(values, buffer.slice(string));
    append(features, tuple(text(feature.name), integer(int(feature.kind)), std::move(values)));
  }
  return features;
}

Reference starts_tar_or_tfrecord(Arguments arguments) {
  const Buffer head(arguments[0]);
  return own(PyBool_FromLong(tar::is_header(head.bytes()) || tfrecord::is_header(head.bytes())));
}

Reference zip_find_directory(Arguments arguments) {
  const auto found = zip::find_directory(Buffer(arguments[0]).bytes(), arguments.number(1));
  return tuple(integer(found.offset), integer(found.size), integer(found.count),
               integer(found.shift));
}

Reference zip_read_directory(Arguments arguments) {
  const Buffer buffer(arguments[0]);
  const zip::Directory directory = {arguments.number(1), buffer.bytes().size(), arguments.number(2),
                                    arguments.number(3)};
  const zip::Index index = [&] {
    const WithoutGil unlocked(is_long(directory.size));
    return zip::read_directory(buffer.bytes(), directory);
  }();
  return tuple(copy(index.names.bytes), copy(index.names.offsets), copy(index.entries));
}

Reference zip_packed_data(Arguments arguments) {
  const Buffer member(arguments[0]);
  return member.slice(zip::packed_data(member.bytes(), arguments.number(1), arguments.number(2)));
}

Reference npy_header(Arguments arguments) {
  const npy::Header header = npy::parse(Buffer(arguments[0]).bytes());
  Reference shape = own(PyTuple_New(header.dimensions));
  for (size_t i = 0; i < header.dimensions; ++i) {
    PyTuple_SET_ITEM(shape.get(), i, integer(header.shape[i]).release());
  }
  Reference descr =
      header.utf8 ? text(header.descr)
                  : own(PyUnicode_DecodeLatin1(header.descr.data(), header.descr.size(), nullptr));
  return tuple(std::move(descr), integer(header.fortran_order), std::move(shape),
               integer(header.count), integer(header.data_offset));
}

Reference wav_dtype(const wav::Wav& wav) {
  const bool widened = wav.array_width() != wav.width;
  const char kind = wav.encoding == wav::Encoding::kFloat ? 'f'
                    : wav.array_width() == 1              ? 'u'
                                                          : 'i';
  const char code[] = {wav.big_endian && !widened ? '>' : '<', kind, char('0' + wav.array_width())};
  return text({code, sizeof code});
}

Reference wav_header(Arguments arguments) {
  static constexpr const char* kEncodings[] = {"pcm", "float", "alaw", "ulaw"};
  const wav::Wav wav = wav::parse(Buffer(arguments[0]).bytes(), arguments.number(1));
  return tuple(integer(wav.sample_rate), integer(wav.channels), integer(wav.frames()),
               integer(wav.bits), text(kEncodings[int(wav.encoding)]), wav_dtype(wav));
}

Reference wav_samples(Arguments arguments) {
  const Buffer buffer(arguments[0]);
  wav::Wav wav = wav::parse(buffer.bytes(), arguments.number(1));
  const uint64_t last = std::min<uint64_t>(arguments.number(3), wav.frames());
  const uint64_t first = std::min<uint64_t>(arguments.number(2), last);
  const uint64_t frame_size = wav.width * wav.channels;
  wav.samples = wav.samples.substr(first * frame_size, (last - first) * frame_size);
  Reference samples;
  if (wav.array_width() == wav.width) {
    samples = buffer.slice(wav.samples);
  } else {
    const uint64_t size = wav.frames() * wav.channels * wav.array_width();
    samples = own(PyByteArray_FromStringAndSize(nullptr, size));
    char* output = PyByteArray_AS_STRING(samples.get());
    const WithoutGil unlocked(is_long(size));
    wav::widen(wav, output);
  }
  return tuple(std::move(samples), wav_dtype(wav),
               tuple(integer(wav.frames()), integer(wav.channels)));
}

// Python's mmap keeps a descriptor open, and a kept sample must not.
struct Mapping {
  PyObject base;
  void* address;
  Py_ssize_t size;

  static int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    const auto* mapping = reinterpret_cast<Mapping*>(self);
    return PyBuffer_FillInfo(view, self, mapping->address, mapping->size, 1, flags);
  }

  static void deallocate(PyObject* self) {
    const auto* mapping = reinterpret_cast<Mapping*>(self);
    if (mapping->address != MAP_FAILED) munmap(mapping->address, mapping->size);
    PyTypeObject* type = Py_TYPE(self);
    type->tp_free(self);
    Py_DECREF(type);
  }
};

PyType_Slot mapping_slots[] = {
    {Py_bf_getbuffer, reinterpret_cast<void*>(Mapping::get_buffer)},
    {Py_tp_dealloc, reinterpret_cast<void*>(Mapping::deallocate)},
    {},
};

PyType_Spec mapping_type = {"spdl_nodes.io._native_formats.Mapping", sizeof(Mapping), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, mapping_slots};

Reference map_file(Arguments arguments) {
  const uint64_t descriptor = arguments.number(0), size = arguments.number(1);
  const Reference type = own(PyObject_GetAttrString(arguments.module, "Mapping"));
  Reference result = own(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.get()), 0));
  auto* mapping = reinterpret_cast<Mapping*>(result.get());
  mapping->size = size;
  mapping->address = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  return mapping->address == MAP_FAILED ? none() : std::move(result);
}

int fill_module(PyObject* module) {
  const Reference type(PyType_FromSpec(&mapping_type));
  const bool failed =
      PyModule_AddObjectRef(module, "Mapping", type.get()) < 0 ||
      PyModule_AddStringConstant(module, "CRC32C",
                                 has_crc32c_instruction() ? "hardware" : "portable") < 0 ||
      PyModule_AddIntConstant(module, "ZIP_TAIL_BYTES", zip::kTailBytes) < 0 ||
      PyModule_AddIntConstant(module, "ZIP_SYMBOLIC_LINK", zip::kSymbolicLink) < 0;
  return failed ? -1 : 0;
}

PyMethodDef methods[] = {
    method<tar_index>("tar_index"),
    method<tar_members<false>>("tar_views"),
    method<tar_members<true>>("tar_copies"),
    method<tfrecord_index>("tfrecord_index"),
    method<tfrecord_size>("tfrecord_size"),
    method<tfrecord_check>("tfrecord_check"),
    method<tfrecords<false>>("tfrecord_views"),
    method<tfrecords<true>>("tfrecord_copies"),
    method<example_features>("example_features"),
    method<starts_tar_or_tfrecord>("starts_tar_or_tfrecord"),
    method<zip_find_directory>("zip_find_directory"),
    method<zip_read_directory>("zip_read_directory"),
    method<zip_packed_data>("zip_packed_data"),
    method<npy_header>("npy_header"),
    method<wav_header>("wav_header"),
    method<wav_samples>("wav_samples"),
    method<map_file>("map_file"),
    {},
};

}  // namespace
}  // namespace spdl_nodes::formats::python

PyMODINIT_FUNC PyInit__native_formats() {
  using namespace spdl_nodes::formats::python;
  return spdl_nodes::define_module<methods, fill_module>("_native_formats");
}
