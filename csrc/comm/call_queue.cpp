#include "comm/call_queue.h"

#include "base/threads.h"

namespace meshccl {

void CallQueue::close() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  work_arrived_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void CallQueue::run(std::span<Job> jobs, const Execute& execute) {
  std::unique_lock lock(mutex_);
  admit_(jobs);
  const uint64_t turn = turns_given_++;
  lock.unlock();
  run_in_turn(turn, jobs, execute);
}

void CallQueue::submit(std::vector<Job> jobs, Execute execute, OnDone on_done) {
  {
    const std::scoped_lock lock(mutex_);
    if (!thread_.joinable()) thread_ = start_thread("meshccl-calls", [this] { serve(); });
    admit_(jobs);
    pending_.push_back({turns_given_++, std::move(jobs), std::move(execute), std::move(on_done)});
  }
  work_arrived_.notify_one();
}

bool CallQueue::is_idle() {
  const std::scoped_lock lock(mutex_);
  return turns_taken_ == turns_given_;
}

void CallQueue::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    work_arrived_.wait(lock, [&] { return is_stopping_ || !pending_.empty(); });
    if (pending_.empty()) return;
    const Pending next = std::move(pending_.front());
    pending_.pop_front();
    lock.unlock();

    std::exception_ptr error;
    try {
      run_in_turn(next.turn, next.jobs, next.execute);
    } catch (const GroupError&) {
      error = std::current_exception();
    }
    next.on_done(error);
  }
}

// Needs no deadline: each earlier call has its own, and fails the group when it passes.
void CallQueue::await_turn(uint64_t turn) {
  std::unique_lock lock(mutex_);
  const auto has_come = [&] { return turns_taken_ == turn; };
  while (!has_come() && !turn_changed_.wait_for(lock, kWaitSlice, has_come)) {
    lock.unlock();
    switchboard_.check();
    lock.lock();
  }
}

void CallQueue::run_in_turn(uint64_t turn, std::span<const Job> jobs, const Execute& execute) {
  or_fail_group(switchboard_, jobs.front().signature, [&] {
    switchboard_.throw_if_failed();
    await_turn(turn);
    execute(jobs);
  });
  {
    const std::scoped_lock lock(mutex_);
    ++turns_taken_;
  }
  turn_changed_.notify_all();
}

}  // namespace meshccl
