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

namespace meshccl {

class Completions : public std::enable_shared_from_this<Completions> {
 public:
  // `task` is run and destroyed on another thread.
  void post(std::function<void()> task);

  // Waits, for a few seconds at most, until no other thread has a task. Idle threads then end.
  void close();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable task_arrived_;
  std::condition_variable task_ended_;
  std::deque<std::function<void()>> tasks_;
  size_t idle_threads_ = 0;
  size_t unfinished_ = 0;
  bool is_closed_ = false;
};

}  // namespace meshccl
