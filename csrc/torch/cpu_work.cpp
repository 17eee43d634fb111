#include "torch/cpu_work.h"

#include "base/clock.h"
#include "torch/errors.h"
#include "torch/interpreter.h"

namespace meshccl {

CpuWork::CpuWork(int rank, c10d::OpType type, CallTensors tensors)
    : Work(rank, type),
      tensors_(std::move(tensors)),
      future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {}

CpuWork::OnDone CpuWork::on_done(std::shared_ptr<Completions> completions) {
  return [self = c10::intrusive_ptr<CpuWork>::reclaim_copy(this),
          completions = std::move(completions)](int peer, std::exception_ptr error) mutable {
    self->conclude(peer, std::move(error));
    completions->post([work = std::move(self)] { work->complete_future(); });
  };
}

void CpuWork::conclude(int peer, std::exception_ptr error) {
  peer_ = peer;
  try {
    if (!error) tensors_.finish();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  finish(error ? as_torch_error(error) : nullptr);
}

void CpuWork::complete_future() {
  if (const std::exception_ptr error = exception()) {
    future_->setError(error);
  } else {
    future_->markCompleted(tensors_.outputs());
  }
}

// The call itself has the group's deadline, so this ends even without one of its own.
bool CpuWork::wait(std::chrono::milliseconds timeout) {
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
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  synchronize();
  return true;
}

}  // namespace meshccl
