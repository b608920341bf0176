// Runs plain loops as AVX2 where the processor has it. Both forms give the same bytes.
#pragma once

#include "../simd_setting.h"

namespace spdl_nodes::audio {

#ifdef __x86_64__
inline bool has_avx2() {
  static const bool answer =
      simd_allowed() && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  return answer;
}

// `flatten` inlines the loops, and so compiles them again with this function's instructions.
template <typename Loops>
__attribute__((target("avx2,bmi,bmi2,lzcnt"), flatten)) auto run_as_avx2(const Loops& loops) {
  return loops();
}
#endif

template <typename Loops>
auto vectorised(const Loops& loops) {
#ifdef __x86_64__
  if (has_avx2()) return run_as_avx2(loops);
#endif
  return loops();
}

}  // namespace spdl_nodes::audio
