#pragma once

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

}  // namespace meshccl
