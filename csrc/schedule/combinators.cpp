#include "schedule/combinators.h"

#include <algorithm>

#include "base/numbers.h"

namespace meshccl {
namespace {

Blocks expand(const Blocks& blocks, const std::vector<Blocks>& groups) {
  Blocks expanded;
  for (const int block : blocks) {
    expanded.insert(expanded.end(), groups[block].begin(), groups[block].end());
  }
  return expanded;
}

}  // namespace

Lane then(Lane first, Lane second) {
  first.width = std::max(first.width, second.width);
  first.degree = std::max(first.degree, second.degree);
  std::ranges::move(second.rounds, std::back_inserter(first.rounds));
  return first;
}

Lane reversed(Lane lane) {
  std::ranges::reverse(lane.rounds);
  for (Round& round : lane.rounds) {
    Round mirrored;
    for (Combine& combine : round.combines) {
      mirrored.sends.push_back({std::move(combine.sources), std::move(combine.blocks)});
    }
    for (Send& send : round.sends) {
      mirrored.combines.push_back({std::move(send.blocks), std::move(send.peers)});
    }
    round = std::move(mirrored);
  }
  return lane;
}

Lane reversed_reducing(Lane lane) {
  lane = reversed(std::move(lane));
  for (Round& round : lane.rounds) {
    for (Combine& combine : round.combines) {
      combine.sources.push_back(lane.rank);
      std::ranges::sort(combine.sources);
    }
  }
  return lane;
}

Lane without_data(Lane lane) {
  for (Round& round : lane.rounds) {
    for (Send& send : round.sends) send.blocks.clear();
    for (Combine& combine : round.combines) combine.blocks.clear();
  }
  return lane;
}

Lane relabelled(Lane lane, const std::vector<int>& ranks, const std::vector<Blocks>& blocks) {
  lane.rank = ranks[lane.rank];
  lane.width *= count_of(std::ranges::max(blocks, {}, &Blocks::size));
  for (Round& round : lane.rounds) {
    for (Send& send : round.sends) {
      for (int& peer : send.peers) peer = ranks[peer];
      send.blocks = expand(send.blocks, blocks);
    }
    for (Combine& combine : round.combines) {
      for (int& source : combine.sources) source = ranks[source];
      combine.blocks = expand(combine.blocks, blocks);
    }
  }
  return lane;
}

Lane along(const std::vector<int>& sides, int dimension, int rank, int blocks,
           const LineAlgorithm& algorithm) {
  const int side = sides[dimension];
  const int stride = std::reduce(sides.begin(), sides.begin() + dimension, 1, std::multiplies{});
  const int place = rank / stride % side;
  const int first_block = rank % std::min(stride, blocks);

  std::vector<int> line(side);
  std::vector<Blocks> groups(side);
  for (int j = 0; j < side; ++j) {
    line[j] = rank + (j - place) * stride;
    for (int block = first_block + j * stride; block < blocks; block += side * stride) {
      groups[j].push_back(block);
    }
  }
  return relabelled(algorithm(place, side), line, groups);
}

std::vector<Lane> over_lanes(const std::vector<Placement>& placements, int rank,
                             const LineAlgorithm& algorithm) {
  std::vector<Lane> lanes;
  for (const Placement& order : placements) {
    std::vector<Blocks> blocks;
    for (const int owner : order) blocks.push_back({owner});
    const auto place = static_cast<int>(std::ranges::find(order, rank) - order.begin());
    lanes.push_back(relabelled(algorithm(place, count_of(order)), order, blocks));
  }
  return lanes;
}

}  // namespace meshccl
