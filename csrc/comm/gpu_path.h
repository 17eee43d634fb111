// Launches a group's CUDA calls, and sets the GPU up when it sees the first.
// They are ordered apart from its CPU calls, as with one Gloo and one NCCL backend.
#pragma once

#include "comm/history.h"
#include "comm/selector.h"
#include "cuda/executor.h"
#include "host/switchboard.h"

namespace meshccl {

class GpuPath {
 public:
  GpuPath(int rank, int ranks, bool is_one_host, const Settings& settings);

  // Throws a UsageError if the group cannot serve tensors on that GPU.
  Job prepare(Call call, const Spec* forced, int ordinal);

  void launch(std::span<Job> jobs, int ordinal, cuda::Stream stream, Switchboard& switchboard,
              History& history, Selector& cpu_selector);

  // From any thread.
  std::optional<std::string> fault() const;
  void abort();

 private:
  bool is_one_host_;
  Selector selector_;

  std::mutex mutex_;
  std::unique_ptr<cuda::Executor> executor_;
  std::atomic<cuda::Executor*> ready_ = nullptr;  // for threads that must not wait for set-up
  std::atomic<int> ordinal_ = -1;
};

}  // namespace meshccl
