// The bucket algorithm: each rank passes to the next the block that it got last.
//
// All-gather costs (p-1) α + (p-1)/p nβ. Wins for long vectors where links are shared, since
// each rank talks to two neighbours only.
#include "schedule/algorithms/algorithms.h"

namespace meshccl {

Lane ring_all_gather(int rank, int ranks) {
  const auto behind = [&](int distance) { return (rank - distance + ranks) % ranks; };
  Lane lane{rank};
  for (int step = 0; step < ranks - 1; ++step) {
    Round& round = lane.rounds.emplace_back();
    round.send((rank + 1) % ranks, {behind(step)});
    round.receive(behind(1), {behind(step + 1)});
  }
  return lane;
}

Family ring_family() {
  using enum Collective;
  return {
      .name = "ring",
      .collectives = {all_reduce, all_gather, reduce_scatter},
      .build = [](const Spec&, const Problem& problem, int rank) -> Schedule {
        const Lane lane = ring_all_gather(rank, problem.ranks);
        return {problem.ranks, {from_all_gather(problem.collective, lane)}};
      },
  };
}

}  // namespace meshccl
