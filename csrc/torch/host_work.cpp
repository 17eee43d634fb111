#include "torch/host_work.h"

#include "base/clock.h"
#include "torch/errors.h"

namespace meshccl {

HostWork::HostWork(const Group& group, int rank, c10d::OpType type, CallTensors tensors)
    : Work(rank, type),
      tensors_(std::move(tensors)),
      communicator_(group.communicator()),
      completions_(group.completions()),
      watch_(group.watch()) {}

HostWork::OnDone HostWork::on_done() {
  return [self = c10::intrusive_ptr<HostWork>::reclaim_copy(this), completions = completions_](
             int peer, std::exception_ptr error) mutable {
    const bool has_future = self->conclude(peer, std::move(error));
    completions->post([work = std::move(self), has_future] {
      settle_thread_on(work->tensors_.device());
      if (has_future) work->algorithm_.run_under([&] { work->run_callbacks(); });
    });
  };
}

void HostWork::start(CallOrder& order, Milliseconds timeout, Submit submit) {
  order_ = order.shared_from_this();
  CallQueue::OnDone done = std::bind_front(on_done(), rank_);
  if (order_->is_clear()) return submit(std::move(done));
  const auto submit_later = [submit = std::move(submit), done = std::move(done)] {
    try {
      submit(done);
    } catch (const std::exception&) {
      done(std::current_exception());
    }
  };
  order_->hold(submit_later, timeout);
}

void HostWork::start_steps(CallOrder& order, Milliseconds timeout, std::function<void()> steps) {
  order_ = order.shared_from_this();
  // `done` keeps the work alive.
  const auto run = [this, steps = std::move(steps), done = on_done(),
                    ticket = watch_->ticket()](const std::shared_ptr<CallOrder::Gap>& gap) {
    std::exception_ptr error;
    try {
      algorithm_.run_under([&] { gap->fill(steps); });
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    done(rank_, error);
  };
  const auto post = [this, run](std::shared_ptr<CallOrder::Gap> gap) {
    completions_->post(std::bind_front(run, std::move(gap)));
  };
  order_->hold_steps(post, timeout);
}

void HostWork::end_with_call(std::unique_ptr<ProfiledCall> profiled) {
  const std::scoped_lock lock(outcome_mutex_);
  if (!is_concluded_) profiled_ = std::move(profiled);
}

bool HostWork::conclude(int peer, std::exception_ptr error) {
  peer_ = peer;
  try {
    if (!error && tensors_.device().is_cpu()) tensors_.copy_out();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  const std::scoped_lock lock(outcome_mutex_);
  is_concluded_ = true;
  profiled_.reset();
  if (error) error_ = as_torch_error(error);
  if (!future_) finish(error_);
  return future_.defined();
}

c10::intrusive_ptr<c10::ivalue::Future> HostWork::getFuture() {
  FutureWatch::Ticket ticket;
  if (!isCompleted()) ticket = with_torch_errors([&] { return watch_->ticket(); });
  std::unique_lock lock(outcome_mutex_);
  if (future_) return future_;
  future_ = tensors_.make_future();
  if (is_concluded_) {
    lock.unlock();
    complete_future();
    return future_;
  }
  // As the first callback: wait() returns once the future is complete, but waits for no other.
  future_->addCallback([this](c10::ivalue::Future&) { finish(error_); });
  ticket_ = std::move(ticket);
  if (order_) {
    gap_ = order_->leave_gap([future = future_](const CallOrder::Action& callback) {
      future->addCallback([callback](c10::ivalue::Future&) { callback(); }, /*uses_future=*/false);
    });
  }
  return future_;
}

void HostWork::run_callbacks() {
  const FutureWatch::Ticket ticket = std::move(ticket_);
  if (!gap_) return complete_future();
  gap_->fill([&] { complete_future(); });
}

void HostWork::complete_future() {
  if (error_) {
    note_failure_reported();
    return future_->setError(error_);
  }
  try {
    tensors_.complete(*future_);
  } catch (const std::exception&) {
    if (future_->completed()) throw;
    error_ = std::current_exception();
    future_->setError(error_);
  }
}

void HostWork::note_failure_reported() const {
  if (const auto communicator = communicator_.lock()) communicator->note_failure_reported();
}

// The call itself has the group's deadline, so this ends even without one of its own.
void HostWork::block(Milliseconds timeout) {
  const Clock::time_point start = Clock::now();
  const Milliseconds slice = timeout > kNoTimeout ? std::min(timeout, kWaitSlice) : kWaitSlice;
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
}

// The call may be held behind a callback that needs the GIL.
bool HostWork::wait(std::chrono::milliseconds timeout) {
  without_gil([&] { with_torch_errors([&] { block(timeout); }); });
  if (const std::exception_ptr error = exception()) {
    note_failure_reported();
    std::rethrow_exception(error);
  }
  synchronize();
  return true;
}

}  // namespace meshccl
