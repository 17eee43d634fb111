// Streams are queues on threads of their own, so that they are as asynchronous as real ones.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

// Under the driver's names for them, so that handles need no casts.
struct CUstream_st {
 public:
  // Streams are never destroyed.
  static CUstream_st* create();
  static CUstream_st& of(CUstream_st* handle);  // null is the default stream
  static void synchronize_all();

  void enqueue(std::function<void()> task);
  uint64_t enqueued();
  bool has_reached(uint64_t tasks);
  void await(uint64_t tasks);
  void synchronize() { await(enqueued()); }

 private:
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  uint64_t done_ = 0;
  uint64_t enqueued_ = 0;
};

struct CUevent_st {
  CUstream_st* stream = nullptr;
  uint64_t tasks = 0;

  void record(CUstream_st& on) { *this = {&on, on.enqueued()}; }
  bool query() const { return stream == nullptr || stream->has_reached(tasks); }

  void synchronize() const {
    if (stream != nullptr) stream->await(tasks);
  }

  void block(CUstream_st& other) const {
    other.enqueue([event = *this] { event.synchronize(); });
  }
};
