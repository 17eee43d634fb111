// Gathers copies and reductions of GPU memory into as few launches as will hold them.
#pragma once

#include <span>

#include "cuda/gpu.h"

namespace meshccl::cuda {

class FoldQueue {
 public:
  // `block_cap` is the user's, or 0.
  FoldQueue(const Gpu& gpu, int block_cap, const Reduction& reduction, Stream stream);

  // What is added between two flushes may run in any order.
  void fold(std::byte* target, std::span<const std::byte* const> sources, size_t bytes,
            device::Scale scale);
  void copy(std::byte* target, const std::byte* source, size_t bytes);
  void flush();

 private:
  const Gpu& gpu_;
  size_t most_blocks_;
  Stream stream_;
  device::Folds folds_{};
  int sources_ = 0;
  size_t bytes_ = 0;
};

}  // namespace meshccl::cuda
