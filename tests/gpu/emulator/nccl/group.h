// What the end of a group does on the host: it connects what is new, and enqueues the calls.
#pragma once

#include "nccl/call.h"

namespace emulator::nccl {

void launch_group(const std::vector<Call>& calls);

}  // namespace emulator::nccl
