#include "comm/meeting.h"

#include <algorithm>
#include <thread>

#include "base/random.h"

namespace meshccl {
namespace {

constexpr const char* kSessionKey = "meshccl/session";

[[noreturn]] void throw_missing(const std::vector<int>& ranks, Milliseconds timeout) {
  throw GroupError(concat("timed out after ", seconds_in(timeout), " s waiting for ",
                          ranks.size() == 1 ? "rank " : "ranks ", join(ranks, ", "),
                          " to join the group; check that every rank started and asks for the "
                          "meshccl backend, or raise the timeout"));
}

}  // namespace

Meeting::Meeting(Store& store, int rank, int ranks, Milliseconds timeout,
                 std::function<void()> check_interrupt)
    : store_(store),
      rank_(rank),
      ranks_(ranks),
      timeout_(timeout),
      check_interrupt_(std::move(check_interrupt)) {
  if (rank != 0) return;
  session_ = std::to_string(random_word());
  store_.set(kSessionKey, session_);
}

std::string Meeting::exchange_bytes(const std::string& card) {
  ++round_;
  return rank_ == 0 ? collect(card) : await_roster(card);
}

std::string Meeting::hand_out_bytes(const std::string& bytes) {
  if (rank_ == 0) {
    store_.set(key("handout"), bytes);
    return bytes;
  }
  while (true) {
    if (const auto handout = store_.try_get(key("handout"))) return *handout;
    if (!pause()) throw_missing({0}, timeout_);
  }
}

std::string Meeting::collect(const std::string& card) {
  std::string roster = card;
  for (int rank = 1; rank < ranks_; ++rank) {
    std::optional<std::string> theirs;
    while (!(theirs = store_.try_get(key(std::to_string(rank))))) {
      if (!pause()) throw_missing(missing_ranks(rank), timeout_);
    }
    roster += *theirs;
  }
  store_.set(key("roster"), roster);
  return roster;
}

std::string Meeting::await_roster(const std::string& card) {
  if (round_ > 1) store_.set(key(std::to_string(rank_)), card);
  while (true) {
    // Read before the roster: rank 0 starts another session only after publishing this one's.
    const std::string latest = round_ > 1 ? session_ : store_.try_get(kSessionKey).value_or("");
    const auto roster = session_.empty() ? std::nullopt : store_.try_get(key("roster"));
    if (roster && roster->find(card) != std::string::npos) return *roster;
    if (latest != session_) {
      session_ = latest;
      store_.set(key(std::to_string(rank_)), card);
    } else if (!pause()) {
      const std::vector<int> missing = session_.empty() ? std::vector<int>{} : missing_ranks(1);
      throw_missing(missing.empty() ? std::vector{0} : missing, timeout_);
    }
  }
}

std::string Meeting::key(const std::string& name) const {
  return concat("meshccl/", session_, "/", round_, "/", name);
}

std::vector<int> Meeting::missing_ranks(int first) {
  std::vector<int> missing;
  for (int rank = first; rank < ranks_; ++rank) {
    if (!store_.try_get(key(std::to_string(rank)))) missing.push_back(rank);
  }
  return missing;
}

// Polls often at first, and less as the wait grows, to spare the store.
bool Meeting::pause() {
  const Clock::duration waited = Clock::now() - start_;
  if (waited > timeout_) return false;
  if (waited > kWaitSlice) check_interrupt_();
  const Clock::duration shortest = std::chrono::microseconds(100);
  std::this_thread::sleep_for(std::clamp<Clock::duration>(waited / 16, shortest, kWaitSlice));
  return true;
}

}  // namespace meshccl
