#include "schedule/collective.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"

namespace meshccl {
namespace {

constexpr int kMostRanks = 32768;  // keeps pair_block within an int

}  // namespace

using enum Collective;

Collective collective_named(std::string_view name) {
  const auto* found = std::ranges::find(kCollectiveNames, name);
  require(found != kCollectiveNames.end(), "unknown collective '", name, "'; choose one of ",
          join(kCollectiveNames, ", "));
  return static_cast<Collective>(found - kCollectiveNames.begin());
}

bool reduces(Collective collective) {
  return collective == all_reduce || collective == reduce_scatter || collective == reduce;
}

bool has_root(Collective collective) {
  return collective == broadcast || collective == reduce || collective == scatter ||
         collective == gather;
}

bool is_cut_freely(Collective collective) {
  return collective == all_reduce || collective == broadcast || collective == reduce;
}

void check(const Problem& problem) {
  require(problem.ranks >= 1 && problem.ranks <= kMostRanks, "a group has 1 to ", kMostRanks,
          " ranks, not ", problem.ranks);
  require(problem.root >= 0 && problem.root < problem.ranks, name_of(problem.collective), ": root ",
          problem.root, " is not in the group; pass a rank from 0 to ", problem.ranks - 1);
}

std::vector<int> input_blocks(const Problem& problem, int rank, int blocks) {
  switch (problem.collective) {
    case all_gather:
    case gather:
      return {rank};
    case broadcast:
    case scatter:
      return sequence(0, rank == problem.root ? blocks : 0);
    case all_to_all:
      return sequence(pair_block(rank, 0, problem.ranks), pair_block(rank + 1, 0, problem.ranks));
    default:
      return sequence(0, blocks);
  }
}

std::vector<int> output_blocks(const Problem& problem, int rank, int blocks) {
  switch (problem.collective) {
    case reduce_scatter:
    case scatter:
      return {rank};
    case reduce:
    case gather:
      return sequence(0, rank == problem.root ? blocks : 0);
    case all_to_all: {
      std::vector<int> arriving = sequence(0, problem.ranks);
      for (int& block : arriving) block = pair_block(block, rank, problem.ranks);
      return arriving;
    }
    default:
      return sequence(0, blocks);
  }
}

}  // namespace meshccl
