#include "comm/host_members.h"

#include "base/error.h"
#include "host/shared_memory.h"

namespace meshccl {

HostMembers::HostMembers(Switchboard& switchboard, const Party& party, const Seating& seating)
    : switchboard_(switchboard),
      party_(party),
      is_one_host_(std::ranges::all_of(party.ranks,
                                       [&](int rank) {
                                         return seating.host_of_rank[rank] ==
                                                seating.host_of_rank[party.ranks[0]];
                                       })),
      patience_(Patience::of_caller(seating.is_crowded)),
      selector_(Device::cpu, seating.cpu_topology(party.ranks), party.own_index, {}),
      executor_(switchboard, party, selector_.topology()) {}

void HostMembers::exchange(Collective collective, Region input, Region output,
                           const Job& occasion) {
  Job job{{.collective = collective,
           .input = {input},
           .output = {output},
           .timeout = occasion.call.timeout}};
  selector_.prepare(job, nullptr);
  job.signature = occasion.signature;
  executor_.run(job, patience_);
}

void HostMembers::run(const Job& job, std::span<const BoundBlock> blocks) {
  executor_.run(job, blocks, patience_);
}

std::vector<cuda::Members::Memory> HostMembers::share_memory(size_t bytes, const Job& occasion) {
  const Descriptor own = make_shared_memory(bytes);
  for (int member = 0; member < ranks(); ++member) {
    if (member == rank()) continue;
    switchboard_.hand_over(rank_in_group(member), memory_line(rank()), own, occasion.call.timeout);
  }
  std::vector<Memory> all(ranks());
  all[rank()] = map_shared_memory(own, bytes);
  for (int member = 0; member < ranks(); ++member) {
    if (member != rank())
      all[member] = map_shared_memory(await_memory(member, occasion.call.timeout), bytes);
  }
  return all;
}

Descriptor HostMembers::await_memory(int member, Milliseconds timeout) {
  const Stall stall{rank_in_group(member), nullptr, Direction::receive};
  Waiter waiter(switchboard_, party_.service, patience_, nullptr);
  while (true) {
    if (Descriptor memory = switchboard_.take_over(stall.peer, memory_line(member))) return memory;
    if (waiter.wait({&stall, 1}) > timeout) {
      throw GroupError(concat("timed out waiting for rank ", stall.peer, " to share its memory"));
    }
  }
}

// Past the executor's tracks. Two ranks make two parties, one for each direction of their
// transfers, and the giver's place tells those apart.
Line HostMembers::memory_line(int giver) const {
  constexpr int kFirstMemoryTrack = 0x8000;
  return {party_.service, kFirstMemoryTrack + giver};
}

std::function<bool()> HostMembers::departure_check() const {
  std::vector<int> others = party_.ranks;
  others.erase(others.begin() + rank());
  return switchboard_.departure_check(others);
}

}  // namespace meshccl
