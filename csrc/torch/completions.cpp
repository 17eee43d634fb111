#include "torch/completions.h"

#include "base/log.h"
#include "base/threads.h"

namespace meshccl {
namespace {

constexpr std::chrono::seconds kIdleLifetime{10};
constexpr std::chrono::seconds kClosingTimeout{5};

// A task may drop the last reference to its group, and so close the pool that it runs in.
thread_local const Completions* serving = nullptr;

}  // namespace

void Completions::post(Task task) {
  const std::scoped_lock lock(mutex_);
  find_thread();
  add(std::move(task));
}

bool Completions::try_post(Task task) {
  const std::scoped_lock lock(mutex_);
  if (!find_thread()) return false;
  add(std::move(task));
  return true;
}

// For one more task.
bool Completions::find_thread() {
  try {
    for (; idle_threads_ <= tasks_.size(); ++idle_threads_) {
      start_thread("meshccl-futures", [self = shared_from_this()] { self->serve(); }).detach();
    }
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Completions::add(Task task) {
  tasks_.push_back(std::move(task));
  ++unfinished_;
  task_arrived_.notify_one();
}

bool Completions::rest(Milliseconds duration) {
  std::unique_lock lock(mutex_);
  closed_.wait_for(lock, duration, [&] { return is_closed_; });
  while (tasks_.size() > idle_threads_) run_next(lock);
  return !is_closed_;
}

void Completions::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  task_arrived_.notify_all();
  closed_.notify_all();
  const size_t own = serving == this ? 1 : 0;
  task_ended_.wait_for(lock, kClosingTimeout, [&] { return unfinished_ <= own; });
}

void Completions::serve() {
  serving = this;
  std::unique_lock lock(mutex_);
  while (true) {
    task_arrived_.wait_for(lock, kIdleLifetime, [&] { return is_closed_ || !tasks_.empty(); });
    --idle_threads_;
    if (tasks_.empty()) return;
    run_next(lock);
    ++idle_threads_;
  }
}

void Completions::run_next(std::unique_lock<std::mutex>& lock) {
  Task task = std::move(tasks_.front());
  tasks_.pop_front();
  lock.unlock();
  try {
    task();
  } catch (const std::exception& error) {
    log(LogLevel::warn, "a future's callback raised: ", error.what());
  }
  task = nullptr;
  lock.lock();
  --unfinished_;
  task_ended_.notify_all();
}

}  // namespace meshccl
