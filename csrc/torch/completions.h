// Threads that complete futures and let go of tensors.
//
// Both may take the GIL, and a future's callback may start a collective and wait for it. So the
// progress thread does neither, and a new thread starts whenever all of these are busy.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "base/clock.h"

namespace meshccl {

class Completions : public std::enable_shared_from_this<Completions> {
 public:
  using Task = std::function<void()>;

  // `task` is run and destroyed on another thread. If none can be started, the first waits for one
  // to be free or at rest, and the second drops the task and returns false.
  void post(Task task);
  bool try_post(Task task);

  // A pause within a long task. Returns false, at once, when the pool closes.
  bool rest(Milliseconds duration);

  // Waits, for a few seconds at most, until no other thread has a task. Idle threads then end.
  void close();

 private:
  bool find_thread();
  void add(Task task);
  void serve();
  void run_next(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable task_arrived_;
  std::condition_variable task_ended_;
  std::condition_variable closed_;
  std::deque<Task> tasks_;
  size_t idle_threads_ = 0;
  size_t unfinished_ = 0;
  bool is_closed_ = false;
};

}  // namespace meshccl
