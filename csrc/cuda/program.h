#pragma once

#include "kernels/device/launch.h"
#include "schedule/plan.h"

namespace meshccl::cuda {

// Packs a plan for the kernel. Throws a UsageError if it does not fit a kernel's arguments.
device::Program pack_program(const Plan& plan, bool divides);

}  // namespace meshccl::cuda
