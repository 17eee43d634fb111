// The host's side of some ranks' CUDA calls, on channels that their CPU calls do not use.
#pragma once

#include "comm/rendezvous.h"
#include "comm/selector.h"
#include "cuda/members.h"
#include "host/executor.h"

namespace meshccl {

class HostMembers final : public cuda::Members {
 public:
  HostMembers(Switchboard& switchboard, const Party& party, const Seating& seating);

  int rank() const override { return party_.own_index; }
  int ranks() const override { return count_of(party_.ranks); }
  int rank_in_group(int member) const override { return party_.ranks[member]; }
  bool is_one_host() const override { return is_one_host_; }

  void exchange(Collective collective, Region input, Region output, const Job& occasion) override;
  void run(const Job& job, std::span<const BoundBlock> blocks) override;
  std::vector<Memory> share_memory(size_t bytes, const Job& occasion) override;
  void check() const override { switchboard_.check(); }
  std::function<bool()> departure_check() const override;

 private:
  Descriptor await_memory(int member, Milliseconds timeout);
  Line memory_line(int giver) const;

  Switchboard& switchboard_;
  Party party_;
  bool is_one_host_;
  Patience patience_;
  Selector selector_;
  HostExecutor executor_;
};

}  // namespace meshccl
