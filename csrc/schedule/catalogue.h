// Every algorithm, by spec.
#pragma once

#include "schedule/family.h"

namespace meshccl {

// Reads a spec, and throws a UsageError if no group could use it.
Spec parse_algorithm(std::string_view text);

bool implements(const Spec& spec, Collective collective);
bool runs_on(const Spec& spec, Device device);

// The one spelling of `spec` for this case; throws a UsageError if it cannot serve it.
Spec fit(const Spec& spec, Collective collective, int ranks);

// One rank's schedule. `spec` comes from `fit`, `all_algorithms` or `candidate_algorithms`.
Schedule build_schedule(const Spec& spec, const Problem& problem, int rank);

std::vector<Spec> all_algorithms(Collective collective, int ranks, Device device = Device::cpu);

// A short list, whatever the rank count, of those worth pricing.
std::vector<Spec> candidate_algorithms(Collective collective, const Topology& topology);

}  // namespace meshccl
