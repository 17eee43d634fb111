#include "torch/host_work.h"

#include "base/clock.h"
#include "torch/errors.h"

namespace meshccl {

HostWork::HostWork(int rank, c10d::OpType type, CallTensors tensors)
    : Work(rank, type), tensors_(std::move(tensors)) {}

HostWork::OnDone HostWork::on_done(const Group& group) {
  communicator_ = group.communicator();
  return [self = c10::intrusive_ptr<HostWork>::reclaim_copy(this),
          completions = group.completions()](int peer, std::exception_ptr error) mutable {
    const bool has_future = self->conclude(peer, std::move(error));
    completions->post([work = std::move(self), has_future] {
      settle_thread_on(work->tensors_.device());
      if (has_future) work->algorithm_.run_under([&] { work->complete_future(); });
    });
  };
}

bool HostWork::conclude(int peer, std::exception_ptr error) {
  peer_ = peer;
  try {
    if (!error && tensors_.device().is_cpu()) tensors_.finish();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  const std::scoped_lock lock(outcome_mutex_);
  is_concluded_ = true;
  if (error) error_ = as_torch_error(error);
  if (!future_) finish(error_);
  return future_.defined();
}

c10::intrusive_ptr<c10::ivalue::Future> HostWork::getFuture() {
  std::unique_lock lock(outcome_mutex_);
  if (future_) return future_;
  future_ = tensors_.make_future();
  if (is_concluded_) {
    lock.unlock();
    complete_future();
  } else {
    // As the first callback: wait() returns once the future is complete, but waits for no other.
    future_->addCallback([this](c10::ivalue::Future&) { finish(error_); });
  }
  return future_;
}

void HostWork::complete_future() {
  if (error_) {
    note_failure_reported();
    future_->setError(error_);
  } else {
    tensors_.complete(*future_);
  }
}

void HostWork::note_failure_reported() const {
  if (const auto communicator = communicator_.lock()) communicator->note_failure_reported();
}

// The call itself has the group's deadline, so this ends even without one of its own.
bool HostWork::wait(std::chrono::milliseconds timeout) {
  const Clock::time_point start = Clock::now();
  const Milliseconds slice = timeout > kNoTimeout ? std::min(timeout, kWaitSlice) : kWaitSlice;
  with_torch_errors([&] {
    std::unique_lock lock(mutex_);
    while (!cv_.wait_for(lock, slice, [&] { return completed_; })) {
      lock.unlock();
      check_interrupt();
      if (timeout > kNoTimeout && Clock::now() - start >= timeout) {
        throw GroupError(concat("wait() timed out after ", seconds_in(timeout), " s; the ",
                                tensors_.call(), " goes on, and can be waited for again"));
      }
      lock.lock();
    }
  });
  if (const std::exception_ptr error = exception()) {
    note_failure_reported();
    std::rethrow_exception(error);
  }
  synchronize();
  return true;
}

}  // namespace meshccl
