#include "comm/communicator.h"

namespace meshccl {
namespace {

constexpr std::chrono::seconds kLeavingPatience{3};
constexpr Milliseconds kLeavingPoll{1};

Directory meet(Store& store, const GroupOptions& options) {
  check({Collective::barrier, options.ranks});
  Meeting meeting(store, options.rank, options.ranks, options.timeout, options.check_interrupt);
  return rendezvous(meeting, options.rank, options.settings, store.host());
}

}  // namespace

Communicator::Communicator(Store& store, const GroupOptions& options)
    : Communicator(meet(store, options), options) {}

Communicator::Communicator(Directory directory, const GroupOptions& options)
    : check_interrupt_(options.check_interrupt),
      selector_(Device::cpu, typical_topology(Device::cpu, directory.host_of_rank), options.rank,
                options.settings),
      gpu_(options.rank, options.ranks, directory.is_one_host, options.settings),
      switchboard_(
          options.rank, std::move(directory.contacts), std::move(directory.listeners),
          {.answer = [this, rank = options.rank](
                         const Greeting& question) { return history_.compare(question, rank); },
           .on_failure = [this] { gpu_.abort(); },
           .check_interrupt = options.check_interrupt}),
      cpu_(switchboard_, history_, selector_.topology(), directory.is_crowded) {
  // Rank 0 may host the store, so nobody goes on, and perhaps exits, until all are done with it.
  const Spec fewest_channels("recursive_doubling");
  cpu_.run_first(prepare({.timeout = options.timeout}, &fewest_channels));
}

Communicator::~Communicator() {
  const Clock::time_point deadline = Clock::now() + kLeavingPatience;
  const auto is_busy = [&] {
    return has_collectives_pending() || (mailbox_ && mailbox_->is_sending());
  };
  while (is_busy() && !switchboard_.has_failed() && Clock::now() < deadline) {
    std::this_thread::sleep_for(kLeavingPoll);
  }
  if (has_collectives_pending()) {
    switchboard_.fail(concat("rank ", switchboard_.rank(), " left the group with a call pending"));
  }
  gpu_.close();
}

void Communicator::run(std::span<Job> jobs) {
  throw_if_failed();
  cpu_.run(jobs);
}

void Communicator::submit(std::vector<Job> jobs, CpuPath::OnDone on_done) {
  throw_if_failed();
  cpu_.submit(std::move(jobs), std::move(on_done));
}

void Communicator::post(Transfer transfer) {
  throw_if_failed();
  std::call_once(mailbox_made_, [&] {
    mailbox_ = std::make_unique<Mailbox>(switchboard_, cpu_.background_patience());
  });
  mailbox_->post(std::move(transfer));
}

Job Communicator::prepare_on_gpu(Call call, const Spec* forced, int ordinal) {
  return gpu_.prepare(std::move(call), forced, ordinal);
}

void Communicator::launch(std::span<Job> jobs, int ordinal, void* stream) {
  throw_if_failed();
  gpu_.launch(jobs, ordinal, static_cast<cuda::Stream>(stream), switchboard_, history_, selector_);
}

void Communicator::throw_if_failed() {
  if (const auto fault = gpu_.fault()) switchboard_.fail(*fault);
  switchboard_.throw_if_failed();
}

void Communicator::drain() {
  while (has_collectives_pending() && !switchboard_.has_failed()) {
    std::this_thread::sleep_for(kLeavingPoll);
    check_interrupt_();
  }
}

void Communicator::abort() {
  switchboard_.fail(concat("rank ", switchboard_.rank(), " aborted the group"));
}

}  // namespace meshccl
