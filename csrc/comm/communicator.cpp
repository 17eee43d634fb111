#include "comm/communicator.h"

#include "base/polling.h"
#include "host/diagnosis.h"

namespace meshccl {
namespace {

constexpr std::chrono::seconds kHoldupWorthAWarning{10};
constexpr std::string_view kBehindCallback =
    "behind the callback of an earlier call's future; a callback must not wait for anything that "
    "needs a later call of its group";

Directory meet(Store& store, const GroupOptions& options) {
  check({Collective::barrier, options.ranks});
  log_level = options.settings.log_level;
  Meeting meeting(store, options.rank, options.ranks, options.timeout, options.check_interrupt);
  try {
    return rendezvous(meeting, options.rank, options.settings, options.whereabouts, store.host());
  } catch (const Interrupt&) {
    meeting.call_off("interrupted");
    throw;
  } catch (const std::exception& error) {
    meeting.call_off(describe_error(error));
    throw;
  }
}

Settings with_tuning(Settings settings, TuningRules rules) {
  settings.tuning = std::move(rules);
  return settings;
}

}  // namespace

Communicator::Communicator(Store& store, const GroupOptions& options)
    : Communicator(meet(store, options), options) {}

Communicator::Communicator(Directory directory, const GroupOptions& options)
    : check_interrupt_(options.check_interrupt),
      seating_(std::move(directory.seating)),
      settings_(with_tuning(options.settings, std::move(directory.tuning))),
      history_(options.rank),
      selector_(Device::cpu, seating_.cpu_topology(sequence(0, options.ranks)), options.rank,
                settings_),
      gpu_(switchboard_, history_, seating_, settings_, options.gpu),
      switchboard_(
          options.rank, std::move(directory.contacts), std::move(directory.listeners), history_,
          {.answer_roll_call = [this](uint64_t call) { return gpu_.answer_roll_call(call); },
           .on_failure = [this] { gpu_.abort(); },
           .check_interrupt = options.check_interrupt},
          explain_numbering(options.global_ranks)),
      cpu_(switchboard_, history_, selector_.topology(), seating_.is_crowded) {
  or_fail_group(switchboard_, {}, [&] { switchboard_.tie_lifeline(options.timeout); });
  // Rank 0 may host the store, so nobody goes on, and perhaps exits, until all are done with it.
  const Spec fewest_channels("recursive_doubling");
  Job barrier{{.timeout = options.timeout}};
  prepare(barrier, &fewest_channels);
  cpu_.run_first(barrier);
}

Communicator::~Communicator() {
  leave();
  gpu_.close();
}

void Communicator::leave() {
  if (has_left_.exchange(true)) return;
  switchboard_.begin_leaving();
  Clock::time_point deadline = Clock::now() + kLeavingPatience;
  const auto can_leave = [&] {
    if (switchboard_.has_failed()) return true;
    const bool has_held = has_held_calls();  // first, since they move on to the queues
    if (!cpu_.is_idle()) {                   // which ends once nothing has moved for that long
      if (has_held) deadline = Clock::now() + kLeavingPatience;
      return false;
    }
    const bool is_busy =
        has_held || gpu_.has_pending(GpuPath::Calls::all) || (mailbox_ && mailbox_->is_sending());
    return !is_busy || Clock::now() > deadline;
  };
  poll_until(can_leave, [] {});
  if (has_held_calls() || gpu_.has_pending(GpuPath::Calls::all))
    switchboard_.fail(describe_leaving(switchboard_.rank()));
  cpu_order_->start_all();
  gpu_order_->start_all();
}

bool Communicator::has_held_calls() const {
  return cpu_order_->has_earlier_calls() || gpu_order_->has_earlier_calls();
}

void Communicator::check_held_calls() {
  for (CallOrder* order : {cpu_order_.get(), gpu_order_.get()}) {
    // A call that runs has a deadline of its own.
    if (!cpu_.is_idle() || gpu_.has_submitted_collectives()) order->note_progress();
    const std::optional<CallOrder::Holdup> holdup = order->holdup();
    if (holdup && holdup->so_far > holdup->timeout) {
      fail(concat("a call on rank ", rank(), " timed out ", kBehindCallback));
    } else if (holdup && holdup->so_far > kHoldupWorthAWarning &&
               !has_warned_of_holdup_.exchange(true)) {
      log(LogLevel::warn, "a call on rank ", rank(), " has long been waiting ", kBehindCallback);
    }
    if (switchboard_.has_failed()) order->start_all();
  }
}

void Communicator::run(std::span<Job> jobs) {
  throw_if_failed();
  cpu_.run(jobs);
}

void Communicator::submit(std::vector<Job> jobs, CallQueue::OnDone on_done) {
  throw_if_failed();
  cpu_.submit(std::move(jobs), std::move(on_done));
}

void Communicator::post(Transfer transfer) {
  throw_if_failed();
  std::call_once(mailbox_made_, [&] {
    try {
      mailbox_ =
          std::make_unique<Mailbox>(switchboard_, Patience::in_background(seating_.is_crowded));
    } catch (const std::exception& error) {
      std::rethrow_exception(fail_in_transfer(switchboard_, error));
    }
  });
  mailbox_->post(std::move(transfer));
}

GpuCircuit& Communicator::prepare_on_gpu(std::span<Job> jobs, const Spec* forced, GpuPlace place) {
  throw_if_failed();
  return gpu_.prepare(jobs, forced, place);
}

GpuCircuit& Communicator::prepare_transfer_on_gpu(Job& job, int peer, Direction direction,
                                                  GpuPlace place) {
  throw_if_failed();
  return gpu_.prepare_transfer(job, peer, direction, place);
}

void Communicator::await_gpu_thread() {
  poll_until([&] { return !gpu_order_->has_earlier_calls() && !gpu_.has_submitted_collectives(); },
             check_interrupt_);
}

void Communicator::throw_if_failed() {
  gpu_.spread_fault();
  switchboard_.throw_if_failed();
}

void Communicator::drain() {
  switchboard_.begin_leaving();
  poll_until(
      [&] {
        const bool is_busy = has_held_calls() || gpu_.has_pending(GpuPath::Calls::all_but_receives);
        return !is_busy || switchboard_.has_failed();
      },
      check_interrupt_);
}

void Communicator::abort() {
  note_failure_reported();
  switchboard_.fail(concat("rank ", switchboard_.rank(), " aborted the group"));
}

}  // namespace meshccl
