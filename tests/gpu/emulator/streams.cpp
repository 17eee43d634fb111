#include "streams.h"

#include <thread>
#include <vector>

namespace {

std::mutex registry_mutex;

std::vector<CUstream_st*>& registry() {
  static auto* const all = new std::vector<CUstream_st*>;
  return *all;
}

}  // namespace

CUstream_st* CUstream_st::create() {
  auto* stream = new CUstream_st;
  std::thread([stream] { stream->serve(); }).detach();
  const std::scoped_lock lock(registry_mutex);
  registry().push_back(stream);
  return stream;
}

CUstream_st& CUstream_st::of(CUstream_st* handle) {
  static CUstream_st* const default_stream = create();
  return handle != nullptr ? *handle : *default_stream;
}

void CUstream_st::synchronize_all() {
  std::unique_lock lock(registry_mutex);
  const std::vector<CUstream_st*> streams = registry();
  lock.unlock();
  for (CUstream_st* stream : streams) stream->synchronize();
}

void CUstream_st::enqueue(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++enqueued_;
  changed_.notify_all();
}

uint64_t CUstream_st::enqueued() {
  const std::scoped_lock lock(mutex_);
  return enqueued_;
}

bool CUstream_st::has_reached(uint64_t tasks) {
  const std::scoped_lock lock(mutex_);
  return done_ >= tasks;
}

void CUstream_st::await(uint64_t tasks) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return done_ >= tasks; });
}

void CUstream_st::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    ++done_;
    changed_.notify_all();
  }
}
