// SPDL_NODES_SIMD=0 makes an x86-64 processor run the portable code that all others run.
#pragma once

#include <cstdlib>
#include <cstring>

namespace spdl_nodes {

inline bool simd_allowed() {
  static const bool allowed = [] {
    const char* setting = std::getenv("SPDL_NODES_SIMD");
    return !setting || std::strcmp(setting, "0") != 0;
  }();
  return allowed;
}

}  // namespace spdl_nodes
