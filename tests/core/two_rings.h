// A schedule with lanes, which no listed algorithm has: one ring each way round.
#pragma once

#include <algorithm>

#include "base/numbers.h"
#include "schedule/algorithms/algorithms.h"

namespace meshccl {

inline Schedule two_rings(Collective collective, int rank, int ranks) {
  const Placement forwards = sequence(0, ranks);
  const Placement backwards(forwards.rbegin(), forwards.rend());
  const auto ring = [&](int place, int places) {
    return from_all_gather(collective, ring_all_gather(place, places));
  };
  return {ranks, over_lanes({forwards, backwards}, rank, ring)};
}

}  // namespace meshccl
