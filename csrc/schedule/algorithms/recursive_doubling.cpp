// All-reduce by exchanging the whole vector across each dimension of a cube.
//
// Costs log p (α + nβ + nγ), and two rounds more where p is not a power of two. Wins for short
// vectors and barriers on many ranks.
#include <algorithm>
#include <bit>

#include "schedule/algorithms/algorithms.h"

namespace meshccl {

Lane doubling_all_reduce(int rank, int ranks) {
  const int cube = static_cast<int>(std::bit_floor(static_cast<unsigned>(ranks)));

  Lane exchange{rank};
  for (int distance = 1; distance < cube; distance *= 2) {
    Round& round = exchange.rounds.emplace_back();
    if (rank >= cube) continue;
    const int partner = rank ^ distance;
    round.send(partner, {0});
    // Both list the lower rank first, so both get the same bits.
    round.combines.push_back({{0}, {std::min(rank, partner), std::max(rank, partner)}});
  }
  if (cube == ranks) return exchange;

  // Each rank beyond the cube hands its vector to one inside, and gets the result back.
  Lane hand_back{rank};
  Round& round = hand_back.rounds.emplace_back();
  if (rank >= cube) round.receive(rank - cube, {0});
  if (rank + cube < ranks) round.send(rank + cube, {0});
  return then(then(reversed_reducing(hand_back), exchange), hand_back);
}

Family recursive_doubling_family() {
  return {
      .name = "recursive_doubling",
      .collectives = {Collective::all_reduce, Collective::barrier},
      .build = [](const Spec&, const Problem& problem, int rank) -> Schedule {
        const Lane lane = doubling_all_reduce(rank, problem.ranks);
        if (problem.collective == Collective::barrier) return {0, {without_data(lane)}};
        return {1, {lane}};
      },
  };
}

}  // namespace meshccl
