#include "file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "jpeg_markers.h"

namespace spdl_nodes::image {
namespace {

// Most photos arrive in this one read, which matters on a network file system.
constexpr size_t kFirstReadBytes = 256 << 10;

[[noreturn]] void throw_errno(int code) { throw std::system_error(code, std::generic_category()); }

class OpenFile {
 public:
  explicit OpenFile(const char* path) {
    // Without O_NONBLOCK, opening a named pipe would wait for a writer.
    while ((descriptor_ = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) {
      if (errno != EINTR) throw_errno(errno);
    }
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { close(descriptor_); }

  size_t size() const {
    struct stat status;
    if (fstat(descriptor_, &status) != 0) throw_errno(errno);
    if (S_ISDIR(status.st_mode)) throw_errno(EISDIR);
    if (!S_ISREG(status.st_mode)) {
      throw FormatError("it is not a regular file; read it yourself and pass the bytes");
    }
    if (status.st_size > kMaxFileBytes) {
      throw FormatError("the file has " + std::to_string(status.st_size) +
                        " bytes, over the limit of " + std::to_string(kMaxFileBytes) +
                        "; remove it or store it smaller");
    }
    return static_cast<size_t>(status.st_size);
  }

  // Returns less than `wanted` only at the end of the file.
  size_t read_into(uint8_t* out, size_t wanted) const {
    size_t done = 0;
    while (done < wanted) {
      const ssize_t count = read(descriptor_, out + done, wanted - done);
      if (count == 0) break;
      if (count > 0) {
        done += static_cast<size_t>(count);
      } else if (errno != EINTR) {
        throw_errno(errno);
      }
    }
    return done;
  }

 private:
  int descriptor_;
};

}  // namespace

Bytes read_jpeg_file(const char* path, Scratch& scratch) {
  const OpenFile file(path);
  const size_t size = file.size();
  uint8_t* data = scratch.take<uint8_t>(size);
  size_t done = file.read_into(data, std::min(size, kFirstReadBytes));
  if (!is_jpeg({data, done})) throw ForeignFormat();
  done += file.read_into(data + done, size - done);
  return {data, done};
}

}  // namespace spdl_nodes::image
