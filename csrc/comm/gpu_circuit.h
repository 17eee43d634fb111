// One ordered line of CUDA calls: a group's collectives, or the transfers from one rank to another.
// Each has its own buffers, stream and progress thread, so that none holds up another.
#pragma once

#include "comm/call_queue.h"
#include "comm/host_members.h"
#include "cuda/engine.h"

namespace meshccl {

// What set-up runs under. It is the same on ranks whose calls differ, which must get through set-up
// to be told how.
Job start_up_for(const Job& occasion);

class GpuCircuit {
 public:
  struct Options {
    Party party;
    cuda::EngineOptions engine;
    bool is_high_priority;
    std::function<void(std::span<Job>)> admit = [](std::span<Job>) {};
  };

  // For a call that the progress thread runs. The first two put work on the side stream, before
  // and after it. `on_done` runs once the stream has finished all of that.
  struct Hooks {
    std::function<void()> before;
    std::function<void()> after;
    CallQueue::OnDone on_done;
  };

  GpuCircuit(Switchboard& switchboard, cuda::Gpu& gpu, const Seating& seating,
             const Options& options);

  // Collective, and one thread at a time. A call that finds the circuit not set up does this first.
  cuda::Engine& set_up(const Job& occasion);

  // The same on the progress thread, so that several circuits can wait for their peers at once.
  std::future<void> begin_set_up(const Job& occasion);

  // Null until it is set up. From any thread.
  cuda::Engine* engine() const { return ready_engine_; }

  // Whether `run` would only put work on the stream, and wait for no peer.
  bool launches_at_once() const;

  void run(std::span<Job> jobs, cuda::Stream stream);
  void submit(std::vector<Job> jobs, Hooks hooks);
  cuda::Stream side_stream() const { return side_stream_.get(); }

  bool is_transfer() const { return options_.is_transfer; }
  bool is_send() const { return is_transfer() && members_.rank() == 0; }
  const cuda::Members& members() const { return members_; }

  // From any thread. If a kernel has given up, the second fails the group with the reason.
  bool has_fault() const { return engine() != nullptr && engine()->status().has_fault(); }
  void spread_fault();

  bool has_submitted() const { return submitted_ > 0; }
  bool is_idle();

  // The circuit must be idle, or the group have failed.
  void close() { queue_.close(); }

 private:
  void defer(std::vector<Job> jobs, CallQueue::Execute execute, CallQueue::OnDone on_done);
  void await_side_stream();

  Switchboard& switchboard_;
  cuda::Gpu& gpu_;
  cuda::EngineOptions options_;
  HostMembers members_;
  std::shared_ptr<CUstream_st> side_stream_;
  std::optional<cuda::Engine> engine_;
  std::atomic<cuda::Engine*> ready_engine_ = nullptr;
  std::atomic<int> submitted_ = 0;
  CallQueue queue_;  // last, as its thread uses the rest
};

}  // namespace meshccl
