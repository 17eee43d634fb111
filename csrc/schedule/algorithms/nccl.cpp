// NCCL's own collective. It has no schedule, and is priced from NVIDIA's published figures.
//
// Wins for long vectors on NVSwitch, whose switches can reduce, and across hosts.
#include "schedule/algorithms/algorithms.h"

namespace meshccl {

Family nccl_family() {
  using enum Collective;
  return {
      .name = std::string(kNccl),
      .collectives = {all_reduce, all_gather, reduce_scatter, broadcast, reduce},
      .build = nullptr,
      .candidates =
          [](Collective, const Topology& topology) {
            const bool may_win = topology.nccl_may_win && topology.ranks() > 1;
            return std::vector<Spec>(may_win ? 1 : 0, Spec(std::string(kNccl)));
          },
  };
}

}  // namespace meshccl
