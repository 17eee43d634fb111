#pragma once

#include <unistd.h>

#include <array>
#include <fstream>
#include <string>

#include "base/numbers.h"

namespace meshccl {

// The same in every container and network namespace of a machine, which share its cores and GPUs.
inline uint64_t machine_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return mix(0, boot_id);
}

inline std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace meshccl
