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
  GpuPath(const GpuPath&) = delete;
  GpuPath& operator=(const GpuPath&) = delete;
  ~GpuPath() { cuda::free_abandoned_arenas(); }

  // Throws a UsageError if the group cannot serve tensors on that GPU.
  Job prepare(Call call, const Spec* forced, int ordinal);

  void launch(std::span<Job> jobs, int ordinal, cuda::Stream stream, Switchboard& switchboard,
              History& history, Selector& cpu_selector);

  bool is_idle();

  // Before the switchboard goes, since peers take its absence to mean that their memory is
  // unmapped.
  void close();

  // From any thread.
  std::optional<std::string> fault();
  void abort();

 private:
  bool is_one_host_;
  Selector selector_;

  std::mutex launching_;  // held through set-up, which waits for peers
  std::mutex replacing_;  // never held for long; both are needed to change executor_
  std::unique_ptr<cuda::Executor> executor_;
  std::atomic<int> ordinal_ = -1;
};

}  // namespace meshccl
