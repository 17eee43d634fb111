// Everyone talks to everyone, or to the root, in one round.
//
// All-gather costs α + (p-1)/p nβ, with p-1 messages a rank. All-reduce takes two such shots, or
// one that costs α + (p-1) n (β + γ). Wins within a host, where a message costs far less than a
// round.
#include "base/error.h"
#include "base/numbers.h"
#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using enum Collective;

// Past this, buffers for every peer take more memory than a saved round is worth.
constexpr int kMostPricedRanks = 64;

// Starts after `rank`, so that the ranks do not all turn to the same peer first.
std::vector<int> others(int rank, int ranks) {
  std::vector<int> peers = sequence(rank + 1, rank + ranks);
  for (int& peer : peers) peer %= ranks;
  return peers;
}

Round gather_from_all(int rank, int ranks) {
  Round round{.sends = {{others(rank, ranks), {rank}}}, .combines = {}};
  for (const int peer : others(rank, ranks)) round.receive(peer, {peer});
  return round;
}

Round reduce_in_one_shot(int rank, int ranks) {
  return {.sends = {{others(rank, ranks), {0}}}, .combines = {{{0}, sequence(0, ranks)}}};
}

Round swap_with_all(int rank, int ranks) {
  Round round;
  for (const int peer : others(rank, ranks)) {
    round.send(peer, {pair_block(rank, peer, ranks)});
    round.receive(peer, {pair_block(peer, rank, ranks)});
  }
  return round;
}

Round broadcast_from(int root, int rank, int ranks) {
  Round round;
  if (rank == root) round.sends.push_back({others(root, ranks), {0}});
  if (rank != root) round.receive(root, {0});
  return round;
}

Round scatter_from(int root, int rank, int ranks) {
  Round round;
  if (rank != root) {
    round.receive(root, {rank});
    return round;
  }
  for (const int peer : others(root, ranks)) round.send(peer, {peer});
  return round;
}

int shots(const Spec& spec) {
  return spec.number("shots", 2);
}

Spec one_shot() {
  return Spec("direct", {{"shots", "1"}});
}

Schedule build(const Spec& spec, const Problem& problem, int rank) {
  const auto [collective, ranks, root] = problem;
  const auto lane = [&, peers = ranks - 1](const Round& round) {
    return peers == 0 ? Lane{rank} : Lane{.rank = rank, .degree = peers, .rounds = {round}};
  };
  if (shots(spec) == 1) return {1, {lane(reduce_in_one_shot(rank, ranks))}};
  switch (collective) {
    case all_to_all:
      return {ranks, {lane(swap_with_all(rank, ranks))}};
    case broadcast:
      return {1, {lane(broadcast_from(root, rank, ranks))}};
    case reduce:
      return {1, {reversed_reducing(lane(broadcast_from(root, rank, ranks)))}};
    case scatter:
      return {ranks, {lane(scatter_from(root, rank, ranks))}};
    case gather:
      return {ranks, {reversed(lane(scatter_from(root, rank, ranks)))}};
    case barrier:
      return {0, {without_data(lane(reduce_in_one_shot(rank, ranks)))}};
    default:
      return {ranks, {from_all_gather(collective, lane(gather_from_all(rank, ranks)))}};
  }
}

void check_shots(const Spec& spec) {
  require(shots(spec) == 1 || shots(spec) == 2, spec.text(), ": shots is 1 or 2");
}

bool implements(const Spec& spec, Collective collective) {
  return shots(spec) == 2 || collective == all_reduce;
}

Spec fit(const Spec& spec, int /*ranks*/) {
  return shots(spec) == 1 ? one_shot() : Spec("direct");
}

std::vector<Spec> variants(Collective collective, int /*ranks*/) {
  if (collective == all_reduce) return {Spec("direct"), one_shot()};
  return {Spec("direct")};
}

std::vector<Spec> candidates(Collective collective, const Topology& topology) {
  if (topology.ranks() > kMostPricedRanks && collective != all_to_all) return {};
  return variants(collective, topology.ranks());
}

}  // namespace

Family direct_family() {
  return {
      .name = "direct",
      .collectives = {all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce,
                      scatter, gather, barrier},
      .build = build,
      .parameters = {"shots"},
      .check = check_shots,
      .implements = implements,
      .fit = fit,
      .variants = variants,
      .candidates = candidates,
  };
}

}  // namespace meshccl
