// The host's one arithmetic routine: reduce N sources into M targets.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "kernels/reduction.h"

namespace meshccl {

// targets[*] = (sources[0] op sources[1] op ...) * factor / divisor. Nothing need be aligned,
// and a target may be a source, but may not overlap one otherwise.
struct Fold {
  const std::byte* const* sources;
  int source_count;
  std::byte* const* targets;
  int target_count;
  size_t bytes;
  double factor = 1;
  double divisor = 1;
  bool streams = false;  // a plain copy goes past the cache
};

using FoldKernel = void (*)(const Fold&);

struct InstructionSet {
  std::string_view name;
  FoldKernel (*kernel)(DType, ReduceOp);  // null where the dtype lacks the operation
};

// Those that this machine can run, the fastest first.
std::vector<InstructionSet> instruction_sets();

FoldKernel fastest_kernel(DType dtype, ReduceOp op);

// Runs `kernel`, unless the fold is a plain copy.
void run_fold(FoldKernel kernel, const Fold& fold);

}  // namespace meshccl
