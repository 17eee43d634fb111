// What a file in algorithms/ provides.
#pragma once

#include <functional>

#include "base/numbers.h"
#include "schedule/collective.h"
#include "schedule/schedule.h"
#include "schedule/spec.h"
#include "topo/placement.h"

namespace meshccl {

// One rank's part in a problem. Ranks, the root and the owners of blocks are numbered by their
// places, so neighbours in number are neighbours in the machine.
struct Role {
  Collective collective;
  int ranks;
  int root;
  int rank;
  const Placement& placement;
  bool is_sketch;  // it is only to be priced, so one round may stand for many
};

// Past this many ranks, buffers for every peer take more memory than a saved round is worth.
constexpr int kMostDirectRanks = 64;

using Specs = std::vector<Spec>;

// A family that has no parameters, and serves any rank count, sets the first three members only.
struct Family {
  std::string name;
  std::vector<Collective> collectives;

  // One rank's schedule, for a spec that `fit` returned.
  Schedule (*build)(const Spec& spec, const Role& role);

  std::vector<std::string> parameters{};

  // Throws a UsageError for parameter values that are wrong in any group.
  void (*check)(const Spec& spec) = nullptr;

  // Narrows `collectives` for some parameter values.
  bool (*implements)(const Spec& spec, Collective collective) = nullptr;

  // The one spelling of `spec` for this case; throws a UsageError if it does not fit.
  Spec (*fit)(const Spec& spec, Collective collective, const Placement& placement) = nullptr;

  // The specs to list, of which those that do not fit are left out. Just the name by default.
  Specs (*variants)(Collective collective, int ranks) = nullptr;

  // The few that are worth pricing, if any are.
  Specs (*candidates)(Collective collective, const Placement& placement) = nullptr;

  // Whether its all-to-all passes blocks through other ranks, which then must know their sizes.
  bool forwards = false;

  // Whether its all-to-all never relies on sizes being shared, so that some ranks may pass split
  // sizes and others not.
  bool allows_mixed_splits = false;

  // Whether each sum is made in one step, in rank order, so that no partial sum is ever rounded.
  bool sums_in_one_step = false;

  // Whether it works on the ranks as they were started, not on their places.
  bool (*ignores_placement)(const Spec& spec) = nullptr;
};

inline int ranks_of(const Placement& placement) {
  return count_of(placement.rank_at);
}

}  // namespace meshccl
