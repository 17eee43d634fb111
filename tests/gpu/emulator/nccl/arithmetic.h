// NCCL's reductions. Each step rounds to the dtype, and MIN and MAX drop NaN.
#pragma once

#include "cuda/nccl.h"

namespace emulator::nccl {

using meshccl::nccl::DataType;
using meshccl::nccl::Operation;

size_t bytes_of(DataType type);  // fails if there is no such type

// `inputs` holds `count` elements from each rank in turn.
void reduce(void* output, const void* inputs, size_t count, int ranks, DataType type,
            Operation operation);

}  // namespace emulator::nccl
