// Ways to make algorithms out of algorithms, after Chan et al.
#pragma once

#include <functional>

#include "schedule/schedule.h"

namespace meshccl {

// An algorithm on a line of ranks: gives the lane of one of them.
using LineAlgorithm = std::function<Lane(int rank, int ranks)>;

// A rank's place on each of several rings or meshes: order[place] is the rank at that place.
using Placement = std::vector<int>;

Lane then(Lane first, Lane second);

// Backwards in time: a scatter becomes a gather.
Lane reversed(Lane lane);

// Backwards, reducing in rank order where the original copied: an all-gather becomes a
// reduce-scatter, and a broadcast a reduce.
Lane reversed_reducing(Lane lane);

// The same messages as tokens: an all-reduce becomes a barrier.
Lane without_data(Lane lane);

// Renames rank i to ranks[i], and block i to all of blocks[i].
Lane relabelled(Lane lane, const std::vector<int>& ranks, const std::vector<Blocks>& blocks);

// Runs `algorithm` along one dimension of a mesh whose first dimension varies fastest. Block
// numbers are read as mesh coordinates too: the line's block j stands for those of the `blocks`
// that match `rank` in earlier dimensions and have j in this one.
Lane along(const std::vector<int>& sides, int dimension, int rank, int blocks,
           const LineAlgorithm& algorithm);

// One lane for each placement, for an algorithm in which block i belongs to rank i.
std::vector<Lane> over_lanes(const std::vector<Placement>& placements, int rank,
                             const LineAlgorithm& algorithm);

}  // namespace meshccl
