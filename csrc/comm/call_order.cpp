// An entry's functions hold tensors, and freeing one may take the GIL. So entries and functions are
// moved to locals that are declared before the locks, and outlive them.
#include "comm/call_order.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace meshccl {
namespace {

thread_local CallOrder::Gap* gap_being_filled = nullptr;

}  // namespace

CallOrder::Gap* CallOrder::own_gap() const {
  const bool is_ours = gap_being_filled != nullptr && gap_being_filled->order_.get() == this;
  return is_ours ? gap_being_filled : nullptr;
}

CallOrder::Entries::const_iterator CallOrder::own_position() const {
  const Gap* gap = own_gap();
  return gap != nullptr ? Entries::const_iterator(gap->entry_) : entries_.end();
}

bool CallOrder::is_clear() const {
  if (is_empty_) return true;
  const std::scoped_lock lock(mutex_);
  return own_position() == entries_.begin();
}

void CallOrder::hold(Action start, Milliseconds timeout) {
  Entries entries;
  entries.push_back({own_gap(), true, std::move(start), timeout});
  add_call(std::move(entries));
}

void CallOrder::hold_steps(const std::function<void(std::shared_ptr<Gap>)>& start,
                           Milliseconds timeout) {
  Entries entries(2, {own_gap(), true, nullptr, timeout});
  auto gap = std::make_shared<Gap>(shared_from_this(), std::next(entries.begin()));
  entries.front().start = std::bind_front(start, std::move(gap));
  add_call(std::move(entries));
}

std::shared_ptr<CallOrder::Gap> CallOrder::leave_gap(std::function<void(Action)> attach) {
  Entries entries;
  entries.push_back({.within = own_gap(), .attach = std::move(attach)});
  auto gap = std::make_shared<Gap>(shared_from_this(), entries.begin());
  entries.front().gap = gap.get();
  const std::scoped_lock lock(mutex_);
  entries_.splice(own_position(), entries);
  is_empty_ = false;
  return gap;
}

void CallOrder::add_call(Entries entries) {
  std::vector<std::pair<std::function<void(Action)>, const Gap*>> passed;
  {
    const std::scoped_lock lock(mutex_);
    const auto position = own_position();
    // This thread's gaps since its last call. The empty range makes the iterator mutable.
    for (auto entry = entries_.erase(position, position); entry != entries_.begin();) {
      if ((--entry)->within != own_gap()) continue;
      if (entry->is_call) break;
      if (entry->attach) passed.emplace_back(std::exchange(entry->attach, nullptr), entry->gap);
    }
    if (std::ranges::none_of(entries_, &Entry::is_call)) progress_at_ = Clock::now();
    entries_.splice(position, entries);
    is_empty_ = false;
  }
  for (const auto& [attach, gap] : passed) {
    // A future that is complete runs this at once, and its gap closes when its callbacks end.
    attach([closing = gap] {
      if (gap_being_filled == closing) gap_being_filled->close();
    });
  }
  start_due(false);
}

void CallOrder::remove(Entries::iterator entry) {
  Entries removed;
  {
    const std::scoped_lock lock(mutex_);
    removed.splice(removed.end(), entries_, entry);
  }
  start_due(false);
}

// A call keeps its place while it starts, so that no other thread finds the order clear.
void CallOrder::start_due(bool skips_gaps) {
  Entries started;
  const std::scoped_lock starting(starting_);
  std::unique_lock lock(mutex_);
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (entry->start) {
      lock.unlock();
      entry->start();
      lock.lock();
      started.splice(started.end(), entries_, entry++);
      progress_at_ = Clock::now();
    } else if (skips_gaps) {
      ++entry;
    } else {
      break;
    }
  }
  is_empty_ = entries_.empty();
}

bool CallOrder::has_earlier_calls() const {
  if (is_empty_) return false;
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(entries_.begin(), own_position(), &Entry::is_call);
}

std::optional<CallOrder::Holdup> CallOrder::holdup() const {
  const std::scoped_lock lock(mutex_);
  const auto first = std::ranges::find_if(entries_, &Entry::is_call);
  if (first == entries_.end()) return std::nullopt;
  return Holdup{Clock::now() - progress_at_, first->timeout};
}

void CallOrder::note_progress() {
  const std::scoped_lock lock(mutex_);
  progress_at_ = Clock::now();
}

void CallOrder::Gap::fill(const Action& action) {
  gap_being_filled = this;
  try {
    action();
  } catch (...) {
    close();
    throw;
  }
  close();
}

void CallOrder::Gap::close() {
  if (gap_being_filled == this) gap_being_filled = nullptr;
  if (const auto order = std::exchange(order_, nullptr)) order->remove(entry_);
}

}  // namespace meshccl
