// Runs plans on CPU memory, on the calling thread.
#pragma once

#include <deque>

#include "host/track.h"
#include "topo/topology.h"

namespace meshccl {

class HostExecutor {
 public:
  HostExecutor(Switchboard& switchboard, Party party, const Topology& topology);
  HostExecutor(const HostExecutor&) = delete;
  HostExecutor& operator=(const HostExecutor&) = delete;

  // One thread at a time. After an exception the channels are out of step: fail the group.
  void run(const Job& job, Patience patience);

  // On these blocks in place of the call's own.
  void run(const Job& job, std::span<const BoundBlock> blocks, Patience patience);

 private:
  void drive(const Job& job, size_t busy_tracks, Patience patience);
  [[noreturn]] void time_out(const Job& job, const std::vector<int>& awaited);
  [[noreturn]] void explain(const Job& job, const Disagreement& disagreement);

  Switchboard& switchboard_;
  Party party_;
  size_t tracks_per_lane_;
  ChannelShape shape_;
  std::deque<Track> tracks_;
  std::vector<BoundBlock> blocks_;
  std::vector<Stall> stalls_;
};

}  // namespace meshccl
