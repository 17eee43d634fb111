// What a group does on its stream. Its calls progress together and have no deadline: they end by
// their peers, or by an abort.
#pragma once

#include "nccl/call.h"

namespace emulator::nccl {

// With `stalls`, nothing moves.
void run_group(const std::vector<Call>& calls, bool stalls);

}  // namespace emulator::nccl
