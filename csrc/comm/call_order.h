// Gives calls that other threads make on a caller's behalf the same place on every rank.
//
// A future's callback runs on the thread that attaches it if the call has already ended, and else
// on one of ours, where it would race with the caller's next call. So a future leaves a *gap* in
// the order. Its callbacks' calls go into the gap, and later calls are *held* until it closes. On
// fast and slow ranks alike, the order is then that of a callback that runs at once.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "base/clock.h"

namespace meshccl {

class CallOrder : public std::enable_shared_from_this<CallOrder> {
 public:
  class Gap;
  using Action = std::function<void()>;

  // Whether a call that this thread makes now may go straight to its queue.
  bool is_clear() const;

  // `start` runs, on any thread, once nothing is before it. It must neither block nor throw.
  void hold(Action start, Milliseconds timeout);

  // The same for a call of several steps, which is given a gap to make them in.
  void hold_steps(const std::function<void(std::shared_ptr<Gap>)>& start, Milliseconds timeout);

  // The gap is for the callbacks that are attached before this thread's next call. At that call
  // `attach` is given one more callback to add, which closes the gap.
  std::shared_ptr<Gap> leave_gap(std::function<void(Action)> attach);

  // Whether a call is held, or between its steps, before the one that this thread would make.
  bool has_earlier_calls() const;

  // Of the first call that is held, since progress was last noted.
  struct Holdup {
    Clock::duration so_far;
    Milliseconds timeout;
  };
  std::optional<Holdup> holdup() const;
  void note_progress();

  // For a group that has failed or is closing.
  void start_all() { start_due(true); }

 private:
  struct Entry {
    const Gap* within = nullptr;
    bool is_call = false;
    Action start{};  // null for a gap
    Milliseconds timeout{};
    std::function<void(Action)> attach{};
    const Gap* gap = nullptr;
  };
  using Entries = std::list<Entry>;

  Gap* own_gap() const;
  Entries::const_iterator own_position() const;
  void add_call(Entries entries);
  void remove(Entries::iterator entry);
  void start_due(bool skips_gaps);

  std::mutex starting_;  // taken before the other
  mutable std::mutex mutex_;
  Entries entries_;
  std::atomic<bool> is_empty_ = true;
  Clock::time_point progress_at_;
};

class CallOrder::Gap {
 public:
  Gap(std::shared_ptr<CallOrder> order, Entries::iterator entry)
      : order_(std::move(order)), entry_(entry) {}
  Gap(const Gap&) = delete;
  Gap& operator=(const Gap&) = delete;
  ~Gap() { close(); }

  // The calls that `action` makes on this thread go into the gap, which then closes.
  void fill(const Action& action);

 private:
  friend CallOrder;

  void close();

  std::shared_ptr<CallOrder> order_;  // null once closed
  Entries::iterator entry_;
};

}  // namespace meshccl
