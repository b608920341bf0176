// Working memory for one sample, reused for the next so that the steady state never page-faults.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "image.h"

namespace spdl_nodes::image {

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<void, Free>;

inline Memory allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 64, bytes ? bytes : 1) != 0) throw std::bad_alloc();
  return Memory(memory);
}

class Scratch {
 public:
  // Uninitialised memory, valid until `recycle`.
  template <typename T>
  T* take(size_t count) {
    if (used_ == slots_.size()) slots_.emplace_back();
    Slot& slot = slots_[used_++];
    const size_t bytes = count * sizeof(T);
    if (!slot.memory || slot.bytes < bytes) {
      slot = {};
      slot = {allocate(bytes), bytes};
    }
    return static_cast<T*>(slot.memory.get());
  }

  View take_image(Size size, int channels) {
    const ptrdiff_t stride = ptrdiff_t{size.width} * channels;
    return {take<uint8_t>(stride * size.height), size.width, size.height, channels, stride};
  }

  void recycle() {
    size_t kept = 0;
    for (Slot& slot : slots_) {
      if (kept + slot.bytes > kKeptBytes) slot = {};
      kept += slot.bytes;
    }
    used_ = 0;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kKeptBytes = 0;  // A roomy slot would hide an overrun.
#else
  static constexpr size_t kKeptBytes = 8 << 20;
#endif

  struct Slot {
    Memory memory;
    size_t bytes = 0;
  };
  std::vector<Slot> slots_;
  size_t used_ = 0;
};

inline Scratch& thread_scratch() {
  thread_local Scratch scratch;
  return scratch;
}

}  // namespace spdl_nodes::image
