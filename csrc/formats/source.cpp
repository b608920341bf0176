#include "source.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace spdl_nodes::formats {

Source::Source(int descriptor) : descriptor_(descriptor) {
  struct stat status;
  if (fstat(descriptor, &status)) throw std::system_error(errno, std::generic_category());
  size_ = status.st_size;
}

Bytes Source::from(uint64_t offset, uint64_t wanted) {
  if (offset >= size_) return {};
  wanted = std::min(wanted, size_ - offset);
  if (descriptor_ < 0 ||
      (offset >= window_offset_ && holds(memory_, offset - window_offset_, wanted))) {
    return memory_.substr(offset - window_offset_);
  }
  // Headers that lie close together are read many at a time.
  const bool close = offset - window_offset_ < memory_.size() + 4096;
  const uint64_t ahead = close ? std::clamp<uint64_t>(2 * memory_.size(), 2048, 65536) : 2048;
  const uint64_t length = std::min(std::max(wanted, ahead), size_ - offset);
  if (window_.size() < length) window_.resize(length);
  uint64_t filled = 0;
  while (filled < length) {
    const ssize_t count = pread(descriptor_, &window_[filled], length - filled, offset + filled);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category());
    if (count == 0) fail("The file was cut off at offset ", offset + filled, " while being read");
    filled += count;
  }
  window_offset_ = offset;
  return memory_ = {window_.data(), filled};
}

}  // namespace spdl_nodes::formats
