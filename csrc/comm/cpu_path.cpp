#include "comm/cpu_path.h"

#include "comm/failing.h"

namespace meshccl {
namespace {

using std::chrono::microseconds;

// Waking from sleep costs tens of microseconds, so a caller, which has nothing else to do, tries
// for several times that. A progress thread shares its core with the computation it overlaps.
constexpr Patience kCallerPatience{.spin = microseconds(20), .yield = microseconds(500)};
constexpr Patience kBackgroundPatience{.spin = microseconds(5), .yield = microseconds(50)};

// Where ranks outnumber cores, the peer is most likely waiting for this very core.
constexpr Patience kCrowdedPatience{.spin = microseconds(0), .yield = microseconds(100)};

}  // namespace

CpuPath::CpuPath(Switchboard& switchboard, History& history, const Topology& topology,
                 bool is_crowded)
    : switchboard_(switchboard),
      history_(history),
      executor_(switchboard, Service::collectives, topology),
      caller_patience_(is_crowded ? kCrowdedPatience : kCallerPatience),
      background_patience_(is_crowded ? kCrowdedPatience : kBackgroundPatience) {}

CpuPath::~CpuPath() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  work_arrived_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void CpuPath::run(std::span<Job> jobs) {
  {
    const std::scoped_lock lock(mutex_);
    history_.admit(jobs);
    admitted_ += jobs.size();
  }
  run_in_turn(jobs, caller_patience_);
}

void CpuPath::submit(std::vector<Job> jobs, OnDone on_done) {
  {
    const std::scoped_lock lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
    history_.admit(jobs);
    admitted_ += jobs.size();
    pending_.push_back({std::move(jobs), std::move(on_done)});
  }
  work_arrived_.notify_one();
}

bool CpuPath::is_idle() {
  const std::scoped_lock lock(mutex_);
  return finished_ == admitted_;
}

void CpuPath::serve() {
  pthread_setname_np(pthread_self(), "meshccl-calls");
  while (true) {
    std::unique_lock lock(mutex_);
    work_arrived_.wait(lock, [&] { return is_stopping_ || !pending_.empty(); });
    if (pending_.empty()) return;
    const Pending next = std::move(pending_.front());
    pending_.pop_front();
    lock.unlock();

    std::exception_ptr error;
    try {
      run_in_turn(next.jobs, background_patience_);
    } catch (const GroupError&) {
      error = std::current_exception();
    }
    next.on_done(error);
  }
}

// Needs no deadline: each earlier call has its own, and fails the group when it passes.
void CpuPath::await_finished(uint64_t number) {
  std::unique_lock lock(mutex_);
  while (finished_ < number) {
    if (turn_changed_.wait_for(lock, kWaitSlice, [&] { return finished_ >= number; })) return;
    lock.unlock();
    switchboard_.check();
    lock.lock();
  }
}

void CpuPath::run_in_turn(std::span<const Job> jobs, Patience patience) {
  const Signature& first = jobs.front().signature;
  or_fail_group(switchboard_, first, [&] {
    switchboard_.throw_if_failed();
    await_finished(first.number - 1);
  });
  execute(jobs, patience);
  {
    const std::scoped_lock lock(mutex_);
    finished_ += jobs.size();
  }
  turn_changed_.notify_all();
}

void CpuPath::execute(std::span<const Job> jobs, Patience patience) {
  for (const Job& job : jobs) {
    or_fail_group(switchboard_, job.signature, [&] { executor_.run(job, patience); });
  }
}

}  // namespace meshccl
