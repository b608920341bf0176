// The module spdl_nodes.io._native_ranges. Its stub describes the function.
#include "../python_module.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <string>
#include <vector>

namespace spdl_nodes::ranges {
namespace {

struct Range {
  long long offset;
  size_t size;
  char* out;
};

struct File {
  std::vector<Range> ranges;
  int error = 0;
  bool is_short = false;
  struct stat status = {};
};

void read_range(int descriptor, const Range& range, File& file) {
  constexpr size_t kMostAtOnce = 1 << 30;
  for (size_t done = 0; done < range.size && !file.error && !file.is_short;) {
    const size_t wanted = std::min(range.size - done, kMostAtOnce);
    const ssize_t count = pread(descriptor, range.out + done, wanted, range.offset + done);
    if (count > 0) done += size_t(count);
    if (count < 0 && errno != EINTR) file.error = errno;
    file.is_short = count == 0;
  }
}

// Reads the first ranges for as long as they are in memory, and returns how many were. It asks for
// all the others at once, so that the storage fetches them side by side.
size_t read_cached([[maybe_unused]] int descriptor, [[maybe_unused]] const File& file) {
  size_t done = 0;
#ifdef RWF_NOWAIT
  const std::vector<Range>& ranges = file.ranges;
  if (ranges.size() < 2) return 0;
  for (; done < ranges.size(); ++done) {
    const Range& range = ranges[done];
    const iovec room = {range.out, range.size};
    if (preadv2(descriptor, &room, 1, range.offset, RWF_NOWAIT) != ssize_t(range.size)) break;
  }
  for (size_t i = done; i < ranges.size(); ++i) {
    // A size of 0 would ask for the rest of the file.
    if (const Range& range = ranges[i]; range.size) {
      posix_fadvise(descriptor, range.offset, range.size, POSIX_FADV_WILLNEED);
    }
  }
#endif
  return done;
}

void read_file(const char* path, File& file) {
  int descriptor;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  while ((descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) {
    if (errno == EINTR) continue;
    file.error = errno;
    return;
  }
  for (size_t i = read_cached(descriptor, file); i < file.ranges.size(); ++i) {
    read_range(descriptor, file.ranges[i], file);
  }
  // Last, because a write changes the times before it changes the bytes.
  if (fstat(descriptor, &file.status) != 0) file.error = errno;
  close(descriptor);
}

long long nanoseconds(const timespec& time) { return time.tv_sec * 1000000000LL + time.tv_nsec; }

PyObject* outcome(const File& file) {
  if (file.error) return PyLong_FromLong(file.error);
  if (file.is_short) Py_RETURN_NONE;
#ifdef __APPLE__
  const timespec modified = file.status.st_mtimespec, changed = file.status.st_ctimespec;
#else
  const timespec modified = file.status.st_mtim, changed = file.status.st_ctim;
#endif
  const long long size = file.status.st_size;
  return Py_BuildValue("LLL", size, nanoseconds(modified), nanoseconds(changed));
}

// Returns a list of bytes objects that `file` is going to fill.
PyObject* make_room(PyObject* spans, File& file) {
  const Reference pairs(checked(PySequence_Tuple(spans)));
  Reference parts(checked(PyList_New(PyTuple_GET_SIZE(pairs.get()))));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(pairs.get()); ++i) {
    const Reference pair(checked(PySequence_Tuple(PyTuple_GET_ITEM(pairs.get(), i))));
    long long offset;
    Py_ssize_t size;
    checked(PyArg_ParseTuple(pair.get(), "Ln", &offset, &size));
    require(offset >= 0 && size >= 0, "an offset or a size is negative");
    PyObject* part = checked(PyBytes_FromStringAndSize(nullptr, size));
    PyList_SET_ITEM(parts.get(), i, part);
    file.ranges.push_back({offset, size_t(size), PyBytes_AS_STRING(part)});
  }
  return parts.release();
}

PyObject* read_ranges(PyObject* argument) {
  const Reference requests(checked(PySequence_Tuple(argument)));
  std::map<std::string, File> files;
  std::vector<std::pair<const File*, Reference>> answers;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(requests.get()); ++i) {
    const Reference request(checked(PySequence_Tuple(PyTuple_GET_ITEM(requests.get(), i))));
    PyObject *encoded, *spans;
    checked(PyArg_ParseTuple(request.get(), "O&O", PyUnicode_FSConverter, &encoded, &spans));
    File& file = files[PyBytes_AS_STRING(Reference(encoded).get())];
    answers.emplace_back(&file, Reference(make_room(spans, file)));
  }

  {
    const WithoutGil unlocked;
    for (auto& [path, file] : files) read_file(path.c_str(), file);
  }

  Reference results(checked(PyList_New(answers.size())));
  for (size_t i = 0; i < answers.size(); ++i) {
    const auto& [file, parts] = answers[i];
    const Reference stamp(checked(outcome(*file)));
    PyObject* filled = file->error || file->is_short ? Py_None : parts.get();
    PyList_SET_ITEM(results.get(), i, checked(PyTuple_Pack(2, stamp.get(), filled)));
  }
  return results.release();
}

PyMethodDef methods[] = {{"read_ranges", entry_point<read_ranges>, METH_O, nullptr}, {}};

}  // namespace
}  // namespace spdl_nodes::ranges

PyMODINIT_FUNC PyInit__native_ranges() {
  return spdl_nodes::define_module<spdl_nodes::ranges::methods>("_native_ranges");
}
