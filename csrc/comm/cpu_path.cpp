#include "comm/cpu_path.h"

namespace meshccl {

CpuPath::CpuPath(Switchboard& switchboard, History& history, const Topology& topology,
                 bool is_crowded)
    : switchboard_(switchboard),
      executor_(switchboard,
                Party::of_all(Service::collectives, switchboard.rank(), switchboard.ranks()),
                topology),
      on_caller_(executing_with(Patience::of_caller(is_crowded))),
      in_background_(executing_with(Patience::in_background(is_crowded))),
      queue_(switchboard, [&history](std::span<Job> jobs) { history.admit(jobs); }) {}

CallQueue::Execute CpuPath::executing_with(Patience patience) {
  return [this, patience](std::span<const Job> jobs) {
    for (const Job& job : jobs) {
      or_fail_group(switchboard_, job.signature, [&] {
        if (job.on_turn) job.on_turn();
        executor_.run(job, patience);
      });
    }
  };
}

}  // namespace meshccl
