#include "comm/gpu_watch.h"

#include "base/log.h"
#include "base/threads.h"
#include "host/diagnosis.h"

namespace meshccl {
namespace {

constexpr std::chrono::seconds kWatchdogPatience{10};
constexpr Milliseconds kBetweenQuestions{1000};

}  // namespace

GpuWatch::GpuWatch(Switchboard& switchboard, Audit& audit,
                   std::function<std::vector<GpuCircuit*>()> circuits, bool ends_process,
                   const std::atomic<bool>& is_reported)
    : switchboard_(switchboard),
      audit_(audit),
      circuits_(std::move(circuits)),
      ends_process_(ends_process),
      is_reported_(is_reported),
      thread_(start_thread("meshccl-watch", [this] { serve(); })) {}

GpuWatch::~GpuWatch() {
  stop_.set_value();
  thread_.join();
}

void GpuWatch::serve() {
  const std::future<void> stop = stop_.get_future();
  do {
    take_turn();
  } while (stop.wait_for(kWaitSlice) != std::future_status::ready);
  take_turn();
  if (!switchboard_.has_failed()) return audit_.say_farewell();
  for (GpuCircuit* circuit : circuits_()) circuit->engine()->nccl().abort();
  if (has_spoilt_output() && !is_reported_) {
    log(LogLevel::warn,
        "a CUDA call's output is wrong, and no later call raised why: ", switchboard_.cause());
  }
}

void GpuWatch::take_turn() {
  try {
    if (!switchboard_.has_failed()) look();
  } catch (const std::exception& error) {
    switchboard_.fail(concat("rank ", switchboard_.rank(), ": ", describe_error(error)));
  }
  if (switchboard_.has_failed()) clean_up();
}

void GpuWatch::look() {
  if (const std::optional<Signature> own = audit_.compare()) return explain_disagreement(*own);
  awaited_.clear();
  for (GpuCircuit* circuit : circuits_()) look_at(*circuit);
  ask_after_awaited();
}

void GpuWatch::look_at(GpuCircuit& circuit) {
  if (circuit.has_fault()) return circuit.spread_fault();
  const device::Status status = circuit.engine()->status().snapshot();
  Seen& seen = seen_[&circuit];
  for (int member = 0; member < device::kMaxRanks; ++member) {
    if (status.waiting_at_ns[member] == seen.status.waiting_at_ns[member]) continue;
    awaited_.insert(circuit.members().rank_in_group(member));
  }
  const bool is_held_up =
      status.nccl_entered_ns != 0 && status.nccl_entered_ns == seen.status.nccl_entered_ns;
  seen.status = status;
  if (!is_held_up) seen.nccl_entered_at = Clock::now();
  const Clock::duration waited = Clock::now() - seen.nccl_entered_at;
  if (is_held_up) return look_at_nccl(circuit, status.nccl_call, waited);
  // In a graph's capture the stream shows nothing.
  if (!circuit.engine()->nccl().is_overdue()) return;
  fail_unless_told_more(concat("NCCL on rank ", switchboard_.rank(),
                               " timed out connecting to its peers; check that every rank makes "
                               "the same calls, or raise the timeout"));
}

// NCCL does not say whom it waits for. So each rank asks after one.
void GpuWatch::look_at_nccl(GpuCircuit& circuit, const device::NcclCall& call,
                            Clock::duration waited) {
  const cuda::Members& members = circuit.members();
  const int peer =
      circuit.is_transfer() ? members.rank_in_group(1 - members.rank()) : audit_.neighbour();
  if (circuit.is_transfer() || !audit_.may_have_finished(call.ends_together != 0)) {
    awaited_.insert(peer);
  }

  const std::string subject = concat("NCCL on rank ", switchboard_.rank());
  if (const auto error = circuit.engine()->nccl().error()) {
    // Most often a rank has died, and another will soon say which.
    if (waited < kBetweenQuestions + 3 * kGrace) return;
    const std::vector<int> gone =
        switchboard_.tell(sequence(0, switchboard_.ranks()), {.purpose = Purpose::question});
    switchboard_.fail(concat(subject, " failed: ", *error,
                             gone.empty() ? "" : "; ranks that have exited: ", join(gone, ", ")));
  } else if (waited > std::chrono::nanoseconds(call.timeout_ns)) {
    if (!circuit.is_transfer()) return explain_nccl_timeout(call);
    switchboard_.fail(concat("a CUDA send or recv by ", subject, " timed out waiting for rank ",
                             peer,
                             "; check that it makes the matching call, or raise the timeout"));
  }
}

// Only a refused connection shows that a rank has left.
void GpuWatch::ask_after_awaited() {
  const Clock::time_point now = Clock::now();
  if (awaited_.empty()) last_unhindered_ = now;
  if (const auto dead = switchboard_.dead_rank();
      dead && now > last_unhindered_ + kPatienceAfterDeath) {
    return fail_for_loss_of(*dead);
  }
  if (!awaited_.empty() && now > next_question_) {
    next_question_ = now + kBetweenQuestions;
    const Greeting question{.purpose = Purpose::question};
    for (const int gone : switchboard_.tell({awaited_.begin(), awaited_.end()}, question)) {
      gone_since_.try_emplace(gone, now);
    }
  }
  for (const auto& [peer, since] : gone_since_) {
    if (awaited_.contains(peer) && now > since + kGrace) return fail_for_loss_of(peer);
  }
}

void GpuWatch::fail_for_loss_of(int peer) {
  switchboard_.fail(concat("a CUDA call on rank ", switchboard_.rank(), ": ", describe_lost(peer)));
}

// Asked, the neighbour fails the group with both sides of the story.
void GpuWatch::explain_disagreement(const Signature& own) {
  has_found_disagreement_ = true;
  switchboard_.tell({audit_.neighbour()}, question_about(own));
  fail_unless_told_more(concat(own.title(), " on rank ", switchboard_.rank(), ": ",
                               describe_disagreement(audit_.neighbour(), own)));
}

void GpuWatch::explain_nccl_timeout(const device::NcclCall& call) {
  switchboard_.call_roll(call.number);
  switchboard_.fail(concat("a CUDA collective by NCCL on rank ", switchboard_.rank(),
                           " timed out after ",
                           seconds_in(std::chrono::nanoseconds(call.timeout_ns)),
                           " s; check that every rank makes the same calls, or raise the timeout"));
}

void GpuWatch::fail_unless_told_more(const std::string& cause) {
  switchboard_.await_news();
  switchboard_.fail(cause);
}

// An aborted NCCL kernel may send garbage, so the news gets to its peers first.
void GpuWatch::clean_up() {
  const Clock::time_point now = Clock::now();
  if (!failed_at_) failed_at_ = now;
  if (now > *failed_at_ + kGrace) {
    for (GpuCircuit* circuit : circuits_()) circuit->engine()->nccl().abort();
  }
  if (!spoilt_at_ && has_spoilt_output()) spoilt_at_ = now;
  const bool is_due = spoilt_at_ && now > *spoilt_at_ + kWatchdogPatience;
  if (!ends_process_ || is_reported_ || !is_due) return;
  log(LogLevel::warn,
      "ending the process, because a CUDA call's output is wrong and no call has come in ",
      kWatchdogPatience.count(),
      " s to raise why (MESHCCL_WATCHDOG=0 prevents this): ", switchboard_.cause());
  std::abort();
}

bool GpuWatch::has_spoilt_output() const {
  return has_found_disagreement_ || std::ranges::any_of(circuits_(), &GpuCircuit::has_fault);
}

}  // namespace meshccl
