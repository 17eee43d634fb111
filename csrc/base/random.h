#pragma once

#include <cstdint>
#include <random>

namespace meshccl {

inline uint64_t random_word() {
  std::random_device source("/dev/urandom");
  return uint64_t{source()} << 32 | source();
}

}  // namespace meshccl
