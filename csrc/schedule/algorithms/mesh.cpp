// Chan's hybrids: the ranks as a mesh, with a ring along each of the first k dimensions and
// doubling along the rest.
//
// With k at its default, all-gather costs Σ(dᵢ-1) α + (p-1)/p nβ. The first dimension carries the
// longest messages, so the mesh wins where that dimension has the fast links: within a host.
#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

using Sides = std::vector<int>;

int ring_dimensions(const Spec& spec, const Sides& sides) {
  return spec.number("k", count_of(sides));
}

Spec spelled(const Sides& sides, int k) {
  Spec::Parameters parameters{{"dims", join(sides, "x")}};
  if (k != count_of(sides)) parameters["k"] = std::to_string(k);
  return Spec("mesh", parameters);
}

// All-gather along the first `dimensions`, the last of them first.
Lane gather_along(const Sides& sides, int dimensions, int k, int rank, int blocks) {
  Lane lane{rank};
  for (int dimension = dimensions - 1; dimension >= 0; --dimension) {
    const auto algorithm = dimension < k ? ring_all_gather : doubling_all_gather;
    lane = then(std::move(lane), along(sides, dimension, rank, blocks, algorithm));
  }
  return lane;
}

Schedule build(const Spec& spec, const Problem& problem, int rank) {
  const Sides sides = spec.numbers("dims");
  const int k = ring_dimensions(spec, sides);
  if (problem.collective != Collective::all_reduce) {
    const Lane all_gather = gather_along(sides, count_of(sides), k, rank, problem.ranks);
    return {problem.ranks, {from_all_gather(problem.collective, all_gather)}};
  }
  const int blocks = std::reduce(sides.begin(), sides.begin() + k, 1, std::multiplies{});
  const Lane all_gather = gather_along(sides, k, k, rank, blocks);
  Lane lane = reversed_reducing(all_gather);
  for (int dimension = k; dimension < count_of(sides); ++dimension) {
    lane = then(std::move(lane), along(sides, dimension, rank, blocks, doubling_all_reduce));
  }
  return {blocks, {then(std::move(lane), all_gather)}};
}

Sides squarest(int ranks) {
  Sides sides{ranks};
  for (int side = 2; side * side <= ranks; ++side) {
    if (ranks % side == 0) sides = {ranks / side, side};
  }
  return sides;
}

// Every ordered way to write `ranks` as a product with no factor of 1.
std::vector<Sides> factorings(int ranks) {
  std::vector<Sides> all{{ranks}};
  for (int side = 2; side * 2 <= ranks; ++side) {
    if (ranks % side != 0) continue;
    for (Sides& sides : factorings(ranks / side)) {
      sides.push_back(side);
      all.push_back(std::move(sides));
    }
  }
  return all;
}

void check_sides(const Spec& spec) {
  const Sides sides = spec.numbers("dims");
  require(std::ranges::count(sides, 0) == 0, spec.text(), ": a side cannot be 0");
  require(!sides.empty() || spec.parameters().empty(), spec.text(),
          ": k needs dims, as in mesh(dims=2x4, k=1)");
  require(ring_dimensions(spec, sides) <= count_of(sides), spec.text(), ": k is from 0 to ",
          sides.size(), ", the number of dimensions");
}

Spec fit(const Spec& spec, int ranks) {
  const Sides sides = spec.parameters().empty() ? squarest(ranks) : spec.numbers("dims");
  const double places = std::accumulate(sides.begin(), sides.end(), 1.0, std::multiplies{});
  require(places == ranks, spec.text(), " needs ", places, " ranks, but the group has ", ranks,
          "; try mesh(dims=", join(squarest(ranks), "x"), ")");
  return spelled(sides, ring_dimensions(spec, sides));
}

std::vector<Spec> variants(Collective /*collective*/, int ranks) {
  std::vector<Spec> specs;
  for (const Sides& sides : factorings(ranks)) {
    for (int k = count_of(sides); k >= 0; --k) specs.push_back(spelled(sides, k));
  }
  return specs;
}

// A row for each host if the hosts look alike, or else the squarest mesh.
std::vector<Spec> candidates(Collective /*collective*/, const Topology& topology) {
  const int ranks = topology.ranks();
  const int row = count_of(topology.ranks_beside(0));
  const bool by_host = row > 1 && row < ranks && ranks % row == 0;
  const Sides sides = by_host ? Sides{row, ranks / row} : squarest(ranks);
  if (sides.size() == 1) return {};
  return {spelled(sides, 2), spelled(sides, 1)};
}

}  // namespace

Family mesh_family() {
  using enum Collective;
  return {
      .name = "mesh",
      .collectives = {all_reduce, all_gather, reduce_scatter},
      .build = build,
      .parameters = {"dims", "k"},
      .check = check_sides,
      .fit = fit,
      .variants = variants,
      .candidates = candidates,
  };
}

}  // namespace meshccl
