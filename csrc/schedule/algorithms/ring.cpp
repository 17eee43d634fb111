// The bucket algorithm: each rank passes to the next the block that it got last.
//
// All-gather costs (p-1) α + (p-1)/p nβ. Wins for long vectors where links are shared, since
// each rank talks to two neighbours only. As many rings run at once as the links have room for.
#include <algorithm>

#include "schedule/algorithms/algorithms.h"
#include "topo/rings.h"

namespace meshccl {
namespace {

using enum Collective;

Lane pass_around(int rank, int ranks, int steps) {
  Lane lane{rank};
  for (int step = 0; step < steps; ++step) {
    Round& round = lane.rounds.emplace_back();
    round.send((rank + 1) % ranks, {modulo(rank - step, ranks)});
    round.receive(modulo(rank - 1, ranks), {modulo(rank - step - 1, ranks)});
  }
  return lane;
}

Lane sketch(int rank, int ranks) {
  Lane lane = pass_around(rank, ranks, std::min(ranks - 1, 1));
  for (Round& round : lane.rounds) round.repeats = ranks - 1;
  return lane;
}

bool ignores_placement(const Spec& spec) {
  return spec.word("order", {"placed", "rank"}) == "rank";
}

// Lanes beyond the placement's rings go round those the other way.
Schedule build(const Spec& spec, const Role& role) {
  std::vector<std::vector<int>> rings = role.placement.rings;
  if (ignores_placement(spec)) rings.assign(1, sequence(0, role.ranks));
  Schedule schedule{role.ranks, {}};
  for (int lane = 0; lane < spec.number("lanes", count_of(rings)); ++lane) {
    std::vector<int>& ring = rings[lane % count_of(rings)];
    const int position = position_in(ring, role.rank);
    const Lane all_gather = (role.is_sketch ? sketch : ring_all_gather)(position, role.ranks);
    schedule.lanes.push_back(on_ranks(ring, from_all_gather(role.collective, all_gather)));
    std::ranges::reverse(ring);
  }
  return schedule;
}

void check_parameters(const Spec& spec) {
  ignores_placement(spec);
  const int lanes = spec.number("lanes", 1);
  require(lanes >= 1 && lanes <= kMostRings, spec.text(), ": lanes is from 1 to ", kMostRings);
}

Spec with_lanes(int lanes) {
  return Spec("ring", {{"lanes", std::to_string(lanes)}});
}

Specs candidates(Collective /*collective*/, const Placement& placement) {
  if (placement.rings.size() == 1) return {Spec("ring")};
  return {Spec("ring"), with_lanes(1)};
}

}  // namespace

Lane ring_all_gather(int rank, int ranks) {
  return pass_around(rank, ranks, ranks - 1);
}

Lane ring_all_gather_among(std::span<const int> places, int index, const Placement& placement) {
  std::vector<int> order = sequence(0, count_of(places));
  std::ranges::sort(order, {}, [&](int each) { return placement.step_in_ring[places[each]]; });
  return on_ranks(order, ring_all_gather(position_in(order, index), count_of(order)));
}

Family ring_family() {
  return {
      .name = "ring",
      .collectives = {all_reduce, all_gather, reduce_scatter},
      .build = build,
      .parameters = {"lanes", "order"},
      .check = check_parameters,
      .fit = [](const Spec& spec, Collective,
                const Placement&) { return spec.without_default("order", "placed"); },
      .variants = [](Collective, int) -> Specs {
        return {Spec("ring"), with_lanes(1), with_lanes(2), Spec("ring", {{"order", "rank"}})};
      },
      .candidates = candidates,
      .ignores_placement = ignores_placement,
  };
}

}  // namespace meshccl
