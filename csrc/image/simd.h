// Runs plain loops as AVX2 where the processor has it. Both forms give the same bytes.
#pragma once

#include "kernels.h"

// No turn of the next loop reads what another writes, even if it works in place.
#ifdef __clang__
#define SPDL_NODES_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define SPDL_NODES_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace spdl_nodes::image {

#ifdef __x86_64__
// `flatten` inlines the loops, and so compiles them again with this function's instructions.
template <typename Loops>
__attribute__((target("avx2"), flatten)) void run_as_avx2(const Loops& loops) {
  loops();
}
#endif

// The loops should take their bounds by value, or a store of a byte might change them.
template <typename Loops>
void vectorised(const Loops& loops) {
#ifdef __x86_64__
  if (&kernels() == &kAvx2Kernels) return run_as_avx2(loops);
#endif
  loops();
}

// Calls function.operator()<kChannels>() for 1, 3 or 4 channels.
template <typename Function>
void with_channels(int channels, const Function& function) {
  if (channels == 1) return function.template operator()<1>();
  if (channels == 3) return function.template operator()<3>();
  function.template operator()<4>();
}

}  // namespace spdl_nodes::image
