#include "torch/completions.h"

#include <thread>

namespace meshccl {
namespace {

constexpr std::chrono::seconds kIdleLifetime{10};
constexpr std::chrono::seconds kClosingTimeout{5};

// A task may drop the last reference to its group, and so close the pool that it runs in.
thread_local const Completions* serving = nullptr;

}  // namespace

void Completions::post(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++unfinished_;
  if (tasks_.size() > idle_threads_) {
    std::thread([self = shared_from_this()] { self->serve(); }).detach();
    ++idle_threads_;
  }
  task_arrived_.notify_one();
}

void Completions::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  task_arrived_.notify_all();
  const size_t own = serving == this ? 1 : 0;
  task_ended_.wait_for(lock, kClosingTimeout, [&] { return unfinished_ <= own; });
}

void Completions::serve() {
  pthread_setname_np(pthread_self(), "meshccl-futures");
  serving = this;
  std::unique_lock lock(mutex_);
  while (true) {
    task_arrived_.wait_for(lock, kIdleLifetime, [&] { return is_closed_ || !tasks_.empty(); });
    --idle_threads_;
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    ++idle_threads_;
    --unfinished_;
    task_ended_.notify_all();
  }
}

}  // namespace meshccl
