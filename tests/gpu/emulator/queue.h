// Tasks that run in order on a thread of their own, as asynchronously as a GPU's.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

namespace emulator {

using Task = std::function<void()>;

// A point that is reached once. What came before it happens before whoever sees it reached.
class Milestone {
 public:
  static std::shared_ptr<Milestone> already_reached();

  void reach();
  bool is_reached();
  void await();
  void await_on_host();  // counts the thread as blocked

 private:
  bool is_reached_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Its owner keeps calls from overlapping. Tasks still run after it is destroyed.
class Queue {
 public:
  Queue() = default;
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  void enqueue(Task task);
  void follow(const std::shared_ptr<Milestone>& milestone);

  // The end of what has been enqueued so far.
  const std::shared_ptr<Milestone>& end() const { return end_; }

 private:
  struct Worker;

  std::shared_ptr<Worker> worker_;  // from the first task on
  std::shared_ptr<Milestone> end_ = Milestone::already_reached();
};

}  // namespace emulator
