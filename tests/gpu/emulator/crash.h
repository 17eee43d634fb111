// For what a real GPU answers with a dead context, or with undefined behaviour.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace emulator {

[[noreturn]] inline void crash(const char* what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what);
  std::abort();
}

}  // namespace emulator
