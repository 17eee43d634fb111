// Bruck's all-to-all: a block that must go d ranks on hops 2^k ranks in round k, for each bit of d.
//
// Costs ⌈log p⌉ (α + n/2 β) at every p. Wins for short vectors on many ranks. With no data it is
// the dissemination barrier, which takes ⌈log p⌉ α where recursive doubling may take a round more.
#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using enum Collective;

// Those that leave `holder` on a hop of that length.
Blocks hopping_from(int holder, int hop, int ranks) {
  Blocks blocks;
  for (int distance = hop; distance < ranks; ++distance) {
    if ((distance & hop) == 0) continue;
    const int source = modulo(holder - distance % hop, ranks);
    blocks.push_back(pair_block(source, (source + distance) % ranks, ranks));
  }
  return blocks;
}

Schedule build(const Spec& /*spec*/, const Role& role) {
  const int ranks = role.ranks;
  Lane lane{.rank = role.rank, .width = ceil_div(ranks, 2)};
  for (int hop = 1; hop < ranks; hop *= 2) {
    const int behind = modulo(role.rank - hop, ranks);
    Round& round = lane.rounds.emplace_back();
    round.send((role.rank + hop) % ranks, hopping_from(role.rank, hop, ranks));
    round.receive(behind, hopping_from(behind, hop, ranks));
  }
  if (role.collective == barrier) return {0, {without_data(lane)}};
  return {ranks, {lane}};
}

}  // namespace

Family bruck_family() {
  return {
      .name = "bruck",
      .collectives = {all_to_all, barrier},
      .build = build,
      .candidates = [](Collective, const Placement&) { return Specs{Spec("bruck")}; },
      .forwards = true,
  };
}

}  // namespace meshccl
