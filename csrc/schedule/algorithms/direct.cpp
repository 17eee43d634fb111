// Everyone talks to everyone, or to the root, in one round.
//
// All-gather costs α + (p-1)/p nβ, with p-1 messages a rank. All-reduce takes two such shots, or
// one that costs α + (p-1) n (β + γ). Wins within a host, where a message costs far less than a
// round.
#include <algorithm>

#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using enum Collective;

// Starts after `rank`, so that the ranks do not all turn to the same peer first.
std::vector<int> others(int rank, int ranks) {
  std::vector<int> peers = sequence(rank + 1, rank + ranks);
  for (int& peer : peers) peer %= ranks;
  return peers;
}

Lane at_once(int rank, int ranks, Round round) {
  if (ranks == 1) return {rank};
  return {.rank = rank, .degree = ranks - 1, .rounds = {std::move(round)}};
}

Lane reduce_in_one_shot(int rank, int ranks) {
  Lane lane = at_once(rank, ranks, {{{others(rank, ranks), {0}}}, {{{0}, sequence(0, ranks)}}});
  lane.completes = Blocks{0};
  return lane;
}

Lane swap_with_all(int rank, int ranks, bool spreads) {
  std::vector<int> peers = others(rank, ranks);
  if (!spreads) std::ranges::sort(peers);
  Round round;
  for (const int peer : peers) {
    round.send(peer, {pair_block(rank, peer, ranks)});
    round.receive(peer, {pair_block(peer, rank, ranks)});
  }
  return at_once(rank, ranks, std::move(round));
}

int shots(const Spec& spec) {
  return spec.number("shots", 2);
}

bool spreads(const Spec& spec) {
  return spec.word("order", {"spread", "rank"}) == "spread";
}

Schedule build(const Spec& spec, const Role& role) {
  const int rank = role.rank;
  const int ranks = role.ranks;
  if (shots(spec) == 1) return {1, {reduce_in_one_shot(rank, ranks)}};
  switch (role.collective) {
    case all_to_all:
      return {ranks, {swap_with_all(rank, ranks, spreads(spec))}};
    case broadcast:
    case reduce:
      return {1, {from_outward(role.collective, direct_broadcast(role.root, rank, ranks))}};
    case scatter:
    case gather:
      return {ranks, {from_outward(role.collective, direct_scatter(role.root, rank, ranks))}};
    case barrier:
      return {0, {without_data(reduce_in_one_shot(rank, ranks))}};
    default:
      return {ranks, {from_all_gather(role.collective, direct_all_gather(rank, ranks))}};
  }
}

void check_parameters(const Spec& spec) {
  require(shots(spec) == 1 || shots(spec) == 2, spec.text(), ": shots is 1 or 2");
  require(spreads(spec) || shots(spec) == 2, spec.text(),
          ": shots is for all_reduce, and order for all_to_all; give one of them");
}

bool implements(const Spec& spec, Collective collective) {
  if (shots(spec) == 1) return collective == all_reduce;
  return spreads(spec) || collective == all_to_all;
}

Spec fit(const Spec& spec, Collective /*collective*/, const Placement& /*placement*/) {
  return spec.without_default("shots", "2").without_default("order", "spread");
}

Spec one_shot() {
  return Spec("direct", {{"shots", "1"}});
}

Specs candidates(Collective collective, const Placement& placement) {
  if (ranks_of(placement) > kMostDirectRanks && collective != all_to_all) return {};
  if (collective == all_reduce) return {Spec("direct"), one_shot()};
  return {Spec("direct")};
}

}  // namespace

Lane direct_all_gather(int rank, int ranks) {
  Round round{.sends = {{others(rank, ranks), {rank}}}, .combines = {}};
  for (const int peer : others(rank, ranks)) round.receive(peer, {peer});
  return at_once(rank, ranks, std::move(round));
}

Lane direct_broadcast(int root, int rank, int ranks) {
  Round round;
  if (rank == root) round.sends.push_back({others(root, ranks), {0}});
  if (rank != root) round.receive(root, {0});
  return at_once(rank, ranks, std::move(round));
}

Lane direct_scatter(int root, int rank, int ranks) {
  Round round;
  if (rank == root) {
    for (const int peer : others(root, ranks)) round.send(peer, {peer});
  } else {
    round.receive(root, {rank});
  }
  return at_once(rank, ranks, std::move(round));
}

Family direct_family() {
  return {
      .name = "direct",
      .collectives = {all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce,
                      scatter, gather, barrier},
      .build = build,
      .parameters = {"order", "shots"},
      .check = check_parameters,
      .implements = implements,
      .fit = fit,
      .variants = [](Collective, int) -> Specs {
        return {Spec("direct"), one_shot(), Spec("direct", {{"order", "rank"}})};
      },
      .candidates = candidates,
      .allows_mixed_splits = true,
      .sums_in_one_step = true,
      // No order is better than another, and this way it sums in rank order.
      .ignores_placement = [](const Spec&) { return true; },
  };
}

}  // namespace meshccl
