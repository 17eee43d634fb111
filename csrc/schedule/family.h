// What a file in algorithms/ provides.
#pragma once

#include "schedule/collective.h"
#include "schedule/schedule.h"
#include "schedule/spec.h"
#include "topo/topology.h"

namespace meshccl {

// The one algorithm that is not ours. It serves CUDA tensors alone.
constexpr std::string_view kNccl = "nccl";

inline bool has_schedule(const Spec& spec) {
  return spec.name() != kNccl;
}

// A family without parameters sets the first three members only.
struct Family {
  std::string name;
  std::vector<Collective> collectives;

  // One rank's schedule, for a spec that `fit` returned.
  Schedule (*build)(const Spec& spec, const Problem& problem, int rank);

  std::vector<std::string> parameters{};

  // Throws a UsageError for parameter values that are wrong in any group.
  void (*check)(const Spec& spec) = nullptr;

  // Narrows `collectives` for some parameter values.
  bool (*implements)(const Spec& spec, Collective collective) = nullptr;

  // The one spelling of `spec` at this rank count; throws a UsageError if it does not fit.
  Spec (*fit)(const Spec& spec, int ranks) = nullptr;

  // Every spec that serves the case.
  std::vector<Spec> (*variants)(Collective collective, int ranks) = nullptr;

  // The few that are worth pricing; all variants by default.
  std::vector<Spec> (*candidates)(Collective collective, const Topology& topology) = nullptr;
};

}  // namespace meshccl
