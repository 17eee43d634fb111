// The minimum spanning tree: split the range of ranks, and give the part without a root one.
//
// Broadcast costs ⌈log p⌉ (α + nβ), and scatter ⌈log p⌉ α + (p-1)/p nβ. Wins on many ranks.
//
// In Hambrusch's γ-split the root keeps more than half, which suits a machine that sends faster
// than it receives. In Ali's priority tree a parent waits for each child's answer, so that a small
// subtree never holds up a large one.
#include <algorithm>

#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using enum Collective;

constexpr int kHalf = 50;

// A scatter hands on the blocks of the other part; a broadcast hands on its one block.
Lane spread(int root, int rank, int ranks, bool scatters, int percent_kept) {
  const auto kept_of = [&](int count) {
    return std::max(count * percent_kept / 100, ceil_div(count, 2));
  };
  Lane lane{.rank = rank, .width = scatters ? ceil_div(ranks, 2) : 1};
  int first = 0;
  int last = ranks;
  for (int largest = ranks; largest > 1; largest = kept_of(largest)) {
    Round& round = lane.rounds.emplace_back();
    if (last - first == 1) continue;

    const int kept = kept_of(last - first);
    const bool root_is_low = root < first + kept;
    const int middle = root_is_low ? first + kept : last - kept;
    const int new_root = root_is_low ? middle : first;
    const auto blocks = [&] {
      return scatters ? sequence(new_root, root_is_low ? last : middle) : Blocks{0};
    };
    if (rank == root) round.send(new_root, blocks());
    if (rank == new_root) round.receive(root, blocks());

    const bool rank_is_low = rank < middle;
    (rank_is_low ? last : first) = middle;
    if (rank_is_low != root_is_low) root = new_root;
  }
  return lane;
}

int percent_kept(const Spec& spec) {
  return spec.number("keep", kHalf);
}

bool is_paced(const Spec& spec) {
  return spec.word("pace", {"none", "light"}) == "light";
}

Schedule build(const Spec& spec, const Role& role) {
  const bool scatters = !is_cut_freely(role.collective);
  Lane lane = spread(role.root, role.rank, role.ranks, scatters, percent_kept(spec));
  if (is_paced(spec)) lane = acknowledged(lane);
  return {scatters ? role.ranks : 1, {from_outward(role.collective, std::move(lane))}};
}

void check_parameters(const Spec& spec) {
  require(percent_kept(spec) >= kHalf && percent_kept(spec) < 100, spec.text(),
          ": keep is a percentage from 50 to 99");
  require(!is_paced(spec) || percent_kept(spec) == kHalf, spec.text(),
          ": keep is for scatter and gather, and pace for broadcast; give one of them");
}

bool implements(const Spec& spec, Collective collective) {
  if (is_paced(spec)) return collective == broadcast;
  return percent_kept(spec) == kHalf || !is_cut_freely(collective);
}

Spec fit(const Spec& spec, Collective /*collective*/, const Placement& /*placement*/) {
  return spec.without_default("keep", "50").without_default("pace", "none");
}

// With the splits that did best on Hambrusch's machine.
Specs variants(Collective /*collective*/, int /*ranks*/) {
  return {Spec("tree"), Spec("tree", {{"keep", "60"}}), Spec("tree", {{"keep", "75"}}),
          Spec("tree", {{"pace", "light"}})};
}

}  // namespace

Lane tree_broadcast(int root, int rank, int ranks) {
  return spread(root, rank, ranks, false, kHalf);
}

Lane tree_scatter(int root, int rank, int ranks) {
  return spread(root, rank, ranks, true, kHalf);
}

Family tree_family() {
  return {
      .name = "tree",
      .collectives = {broadcast, reduce, scatter, gather},
      .build = build,
      .parameters = {"keep", "pace"},
      .check = check_parameters,
      .implements = implements,
      .fit = fit,
      .variants = variants,
      .candidates = [](Collective, const Placement&) { return Specs{Spec("tree")}; },
  };
}

}  // namespace meshccl
