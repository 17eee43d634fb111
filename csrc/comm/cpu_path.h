// Runs a group's CPU calls one at a time, in the order they were made: a blocking call on its
// caller's thread, and an asynchronous one on a progress thread.
#pragma once

#include <condition_variable>
#include <deque>

#include "comm/history.h"
#include "host/executor.h"

namespace meshccl {

class CpuPath {
 public:
  // Runs on the progress thread, with null on success. It must neither block nor throw.
  using OnDone = std::function<void(std::exception_ptr)>;

  CpuPath(Switchboard& switchboard, History& history, const Topology& topology, bool is_crowded);
  CpuPath(const CpuPath&) = delete;
  CpuPath& operator=(const CpuPath&) = delete;

  // The group must be idle, or have failed.
  ~CpuPath();

  void run(std::span<Job> jobs);
  void submit(std::vector<Job> jobs, OnDone on_done);

  // For start-up: neither numbered nor queued.
  void run_first(const Job& job) { execute({&job, 1}, caller_patience_); }

  bool is_idle();
  Patience background_patience() const { return background_patience_; }

 private:
  struct Pending {
    std::vector<Job> jobs;
    OnDone on_done;
  };

  void serve();
  void await_finished(uint64_t number);
  void run_in_turn(std::span<const Job> jobs, Patience patience);
  void execute(std::span<const Job> jobs, Patience patience);

  Switchboard& switchboard_;
  History& history_;
  HostExecutor executor_;
  Patience caller_patience_;
  Patience background_patience_;

  std::mutex mutex_;
  std::condition_variable turn_changed_;
  std::condition_variable work_arrived_;
  uint64_t admitted_ = 0;  // the number of the latest call
  uint64_t finished_ = 0;  // likewise
  std::deque<Pending> pending_;
  bool is_stopping_ = false;
  std::thread thread_;  // started by the first asynchronous call
};

}  // namespace meshccl
