// Runs a group's CPU calls.
#pragma once

#include "comm/call_queue.h"
#include "host/executor.h"
#include "host/history.h"

namespace meshccl {

class CpuPath {
 public:
  CpuPath(Switchboard& switchboard, History& history, const Topology& topology, bool is_crowded);

  void run(std::span<Job> jobs) { queue_.run(jobs, on_caller_); }
  void submit(std::vector<Job> jobs, CallQueue::OnDone on_done) {
    queue_.submit(std::move(jobs), in_background_, std::move(on_done));
  }

  // For start-up: neither numbered nor queued.
  void run_first(const Job& job) { on_caller_({&job, 1}); }

  bool is_idle() { return queue_.is_idle(); }

 private:
  CallQueue::Execute executing_with(Patience patience);

  Switchboard& switchboard_;
  HostExecutor executor_;
  CallQueue::Execute on_caller_;
  CallQueue::Execute in_background_;
  CallQueue queue_;  // last, as its thread uses the rest
};

}  // namespace meshccl
