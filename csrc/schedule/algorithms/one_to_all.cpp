// A barrier in which every rank reports to the first, which then releases them all.
//
// Costs 2α, with 2 (p-1) messages in all. Wins on few ranks where messages share one link.
#include "schedule/algorithms/algorithms.h"

namespace meshccl {

Family one_to_all_family() {
  return {
      .name = "one_to_all",
      .collectives = {Collective::barrier},
      .build = [](const Spec&, const Role& role) -> Schedule {
        const Lane release = without_data(direct_broadcast(0, role.rank, role.ranks));
        return {0, {then(reversed(release), release)}};
      },
  };
}

}  // namespace meshccl
