#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "call/call.h"

namespace meshccl {

// Sets the call's reduction. Throws a UsageError where `op` has no meaning for the dtype.
void set_reduction(Call& call, at::ScalarType dtype, const c10d::ReduceOp& op, int ranks);

}  // namespace meshccl
