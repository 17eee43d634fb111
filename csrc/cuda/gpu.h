// One GPU as this process sees it. It is made once, and kept.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cuda/kernels.h"

namespace meshccl::cuda {

// Ordinals differ between processes, so ranks compare these.
struct GpuFacts {
  Uuid uuid;                    // of the MIG instance, if it is one
  std::array<char, 32> bus_id;  // of the whole card
  int architecture;
  int multiprocessors;
  bool has_multicast;  // only NVSwitch offers it, and the driver says so even where NVML is silent
};

class Gpu {
 public:
  static Gpu& get(int ordinal);

  int ordinal() const { return ordinal_; }
  Context context() const { return context_; }
  const GpuFacts& facts() const { return facts_; }
  const Kernels& kernels() const { return kernels_; }

  // A stream that nothing else uses, unlike those of torch's pool: a receive that waits in one
  // must hold up no send. torch's allocator may remember it, so it is kept for another borrower.
  std::shared_ptr<CUstream_st> borrow_stream(bool is_high_priority);

 private:
  explicit Gpu(int ordinal);

  int ordinal_;
  Context context_;
  GpuFacts facts_;
  std::mutex mutex_;
  std::array<std::vector<Stream>, 2> spare_streams_;  // by priority
  Kernels kernels_;
};

}  // namespace meshccl::cuda
