#include "host/executor.h"

#include "base/error.h"
#include "base/numbers.h"
#include "host/diagnosis.h"

namespace meshccl {
namespace {

// Over a network, several passes are in flight, so that a link's delay is hidden.
constexpr size_t kNetworkTracks = 2;

// Messages shrink as ranks are added, since a rank may have a channel to each.
ChannelShape shape_for(const Topology& topology) {
  const size_t share = round_down(2 * kMiB / topology.ranks(), 4 * kKiB);
  const size_t least = kSliceAlignment * widest_message(topology.ranks());
  if (topology.spans_hosts()) return {std::max(least, std::clamp(share, 64 * kKiB, 512 * kKiB)), 2};
  return {std::max(least, std::min(share, 256 * kKiB)), 4};
}

// That is more than a rank's share of the last cache on most machines. A reduction has just read
// the lines that it writes.
bool should_stream(const Call& call) {
  constexpr size_t kLeastStreamedBytes = 16 * kMiB;
  return !reduces(call.collective) && call.output.bytes() >= kLeastStreamedBytes;
}

}  // namespace

HostExecutor::HostExecutor(Switchboard& switchboard, Party party, const Topology& topology)
    : switchboard_(switchboard),
      party_(std::move(party)),
      tracks_per_lane_(topology.spans_hosts() ? kNetworkTracks : 1),
      shape_(shape_for(topology)) {}

void HostExecutor::run(const Job& job, Patience patience) {
  bind(*job.plan, job.call.input, job.call.output, blocks_);
  run(job, blocks_, patience);
}

void HostExecutor::run(const Job& job, std::span<const BoundBlock> blocks, Patience patience) {
  const Plan& plan = *job.plan;
  const Reduction& reduction = job.call.reduction;
  const Run run{
      .job = job,
      .blocks = blocks,
      .slicing = slice(plan, {largest_bytes(blocks), job.sizes_are_shared}, shape_.message_bytes,
                       plan.lanes.size()),
      .tracks = tracks_per_lane_ * plan.lanes.size(),
      .kernel = fastest_kernel(reduction.dtype, reduction.op),
      .label = mix(job.signature.digest, job.signature.number),
      .streams = should_stream(job.call),
  };
  const size_t busy_tracks = std::min(run.tracks, run.slicing.passes);
  while (tracks_.size() < busy_tracks) {
    tracks_.emplace_back(switchboard_, party_, count_of(tracks_), shape_);
  }
  for (size_t i = 0; i < busy_tracks; ++i) tracks_[i].start(run);
  try {
    drive(job, busy_tracks, patience);
  } catch (const Disagreement& disagreement) {
    explain(job, disagreement);
  } catch (const Unreachable& unreachable) {
    if (job.signature.number == 0) throw;
    time_out(job, {unreachable.peer});
  }
  switchboard_.history().note_finished(job.signature);
}

void HostExecutor::drive(const Job& job, size_t busy_tracks, Patience patience) {
  Waiter waiter(switchboard_, party_.service, patience, &job.signature);
  while (true) {
    stalls_.clear();
    bool has_moved = false;
    bool is_done = true;
    for (size_t i = 0; i < busy_tracks; ++i) {
      has_moved |= tracks_[i].advance(stalls_);
      is_done &= tracks_[i].is_done();
    }
    if (is_done) return;
    if (has_moved) {
      waiter.note_progress();
    } else if (waiter.wait(stalls_) > job.call.timeout) {
      time_out(job, peers_in(stalls_));
    }
  }
}

void HostExecutor::time_out(const Job& job, const std::vector<int>& awaited) {
  throw GroupError(concat("timed out after ", seconds_in(job.call.timeout), " s waiting for ",
                          name_missing(switchboard_, awaited, &job.signature),
                          "; check that every rank makes this call, or raise the timeout"));
}

void HostExecutor::explain(const Job& job, const Disagreement& disagreement) {
  confront(switchboard_, disagreement.peer, job.signature);
  if (job.call.collective == Collective::all_to_all) {
    throw GroupError(concat("rank ", disagreement.peer, " does not send the ",
                            disagreement.expected_bytes,
                            " bytes that this rank expects of it; check the split sizes"));
  }
  throw GroupError(describe_disagreement(disagreement.peer, job.signature));
}

}  // namespace meshccl
