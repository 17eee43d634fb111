#include "torch/future_watch.h"

#include "base/error.h"
#include "torch/interpreter.h"

namespace meshccl {
namespace {

// Calls that are under way get this long to end after Ctrl-C, which leaves the group usable.
constexpr Milliseconds kInterruptGrace{300};

}  // namespace

FutureWatch::Ticket FutureWatch::ticket() {
  watch_interrupts();
  const std::scoped_lock lock(mutex_);
  if (!is_watching_) {
    is_watching_ = completions_->try_post([self = shared_from_this()] { self->keep_watch(); });
    if (!is_watching_) {
      throw GroupError("cannot start a thread for a future; free memory, or raise `ulimit -u`");
    }
  }
  ++tickets_;
  return {this, [self = shared_from_this()](void*) { --self->tickets_; }};
}

void FutureWatch::keep_watch() {
  Clock::time_point uninterrupted_at = Clock::now();
  while (completions_->rest(kWaitSlice) && has_tickets()) {
    if (!has_unattended_interrupt()) uninterrupted_at = Clock::now();
    const bool gives_up =
        Clock::now() - uninterrupted_at > kInterruptGrace && does_interrupt_insist();
    const std::shared_ptr<Communicator> communicator = communicator_.lock();
    if (!communicator) continue;
    if (gives_up) {
      prefer_interrupt_to_next_error();
      communicator->fail(concat("rank ", communicator->rank(), " was interrupted"));
    }
    communicator->check_held_calls();
  }
}

bool FutureWatch::has_tickets() {
  const std::scoped_lock lock(mutex_);
  return is_watching_ = tickets_ > 0;
}

}  // namespace meshccl
