// The minimum spanning tree: halve the range of ranks, and give the half without a root one.
//
// Broadcast costs ⌈log p⌉ (α + nβ), and scatter ⌈log p⌉ α + (p-1)/p nβ. Wins on many ranks.
#include "base/numbers.h"
#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using enum Collective;

// A scatter hands on the blocks of the other half; a broadcast hands on its one block.
Lane spread(int root, int rank, int ranks, bool scatters) {
  Lane lane{.rank = rank, .width = scatters ? ceil_div(ranks, 2) : 1};
  int first = 0;
  int last = ranks;
  for (int reached = 1; reached < ranks; reached *= 2) {
    Round& round = lane.rounds.emplace_back();
    if (last - first == 1) continue;

    const int middle = ceil_div(first + last, 2);
    const bool root_is_low = root < middle;
    const int new_root = root_is_low ? middle : first;
    const Blocks blocks = scatters ? sequence(new_root, root_is_low ? last : middle) : Blocks{0};
    if (rank == root) round.send(new_root, blocks);
    if (rank == new_root) round.receive(root, blocks);

    const bool rank_is_low = rank < middle;
    (rank_is_low ? last : first) = middle;
    if (rank_is_low != root_is_low) root = new_root;
  }
  return lane;
}

Schedule build(const Spec& /*spec*/, const Problem& problem, int rank) {
  const bool scatters = !is_cut_freely(problem.collective);
  Lane lane = spread(problem.root, rank, problem.ranks, scatters);
  if (problem.collective == reduce) lane = reversed_reducing(lane);
  if (problem.collective == gather) lane = reversed(lane);
  return {scatters ? problem.ranks : 1, {lane}};
}

}  // namespace

Family tree_family() {
  return {.name = "tree", .collectives = {broadcast, reduce, scatter, gather}, .build = build};
}

}  // namespace meshccl
