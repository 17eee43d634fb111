// The families, and the parts that they share.
//
// Costs are for p ranks and a vector of n bytes: α a round, β a byte sent, γ a byte reduced.
#pragma once

#include "schedule/combinators.h"
#include "schedule/family.h"

namespace meshccl {

Family direct_family();
Family halving_doubling_family();
Family mesh_family();
Family nccl_family();
Family recursive_doubling_family();
Family ring_family();
Family tree_family();

Lane ring_all_gather(int rank, int ranks);
Lane doubling_all_gather(int rank, int ranks);
Lane doubling_all_reduce(int rank, int ranks);

// An all-gather is also a reduce-scatter (backwards) and an all-reduce (backwards, then forwards).
inline Lane from_all_gather(Collective collective, const Lane& all_gather) {
  if (collective == Collective::all_gather) return all_gather;
  Lane reduce_scatter = reversed_reducing(all_gather);
  if (collective == Collective::reduce_scatter) return reduce_scatter;
  return then(std::move(reduce_scatter), all_gather);
}

}  // namespace meshccl
