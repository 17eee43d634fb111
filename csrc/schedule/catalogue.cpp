#include "schedule/catalogue.h"

#include <algorithm>

#include "base/error.h"
#include "schedule/algorithms/algorithms.h"

namespace meshccl {
namespace {

// Of two algorithms that cost the same, the earlier is chosen.
const std::vector<Family>& families() {
  // Never destroyed: threads may still make calls while the process exits.
  static const auto* const all = new std::vector<Family>{
      ring_family(),
      halving_doubling_family(),
      recursive_doubling_family(),
      direct_family(),
      mesh_family(),
      tree_family(),
      nccl_family(),
  };
  return *all;
}

const Family& family_of(const Spec& spec) {
  const auto found = std::ranges::find(families(), spec.name(), &Family::name);
  if (found != families().end()) return *found;
  std::vector<std::string> names;
  for (const Family& family : families()) names.push_back(family.name);
  throw UsageError(
      concat("unknown algorithm '", spec.name(), "'; choose one of ", join(names, ", ")));
}

bool serves(const Family& family, Collective collective) {
  return std::ranges::count(family.collectives, collective) > 0;
}

std::vector<Spec> variants(const Family& family, Collective collective, int ranks) {
  return family.variants ? family.variants(collective, ranks) : std::vector{Spec(family.name)};
}

template <class List>
std::vector<Spec> collect(Collective collective, List list) {
  std::vector<Spec> specs;
  for (const Family& family : families()) {
    if (serves(family, collective)) std::ranges::move(list(family), std::back_inserter(specs));
  }
  return specs;
}

}  // namespace

Spec parse_algorithm(std::string_view text) {
  Spec spec = Spec::parse(text);
  const Family& family = family_of(spec);
  for (const auto& [key, value] : spec.parameters()) {
    require(std::ranges::count(family.parameters, key) > 0, family.name, " has no parameter '", key,
            "'; it takes ", family.parameters.empty() ? "none" : join(family.parameters, ", "));
  }
  if (family.check) family.check(spec);
  return spec;
}

bool implements(const Spec& spec, Collective collective) {
  const Family& family = family_of(spec);
  return serves(family, collective) && (!family.implements || family.implements(spec, collective));
}

bool runs_on(const Spec& spec, Device device) {
  return has_schedule(spec) || device == Device::cuda;
}

Spec fit(const Spec& spec, Collective collective, int ranks) {
  require(implements(spec, collective), spec.text(), " does not implement ", name_of(collective),
          "; meshccl.algorithms(\"", name_of(collective), "\", ranks=", ranks,
          ") lists those that do");
  const Family& family = family_of(spec);
  return family.fit ? family.fit(spec, ranks) : spec;
}

Schedule build_schedule(const Spec& spec, const Problem& problem, int rank) {
  require(has_schedule(spec), spec.text(), " has no schedule to show; choose another algorithm");
  return family_of(spec).build(spec, problem, rank);
}

std::vector<Spec> all_algorithms(Collective collective, int ranks, Device device) {
  check({collective, ranks});
  std::vector<Spec> specs = collect(
      collective, [&](const Family& family) { return variants(family, collective, ranks); });
  std::erase_if(specs, [&](const Spec& spec) { return !runs_on(spec, device); });
  return specs;
}

std::vector<Spec> candidate_algorithms(Collective collective, const Topology& topology) {
  return collect(collective, [&](const Family& family) {
    return family.candidates ? family.candidates(collective, topology)
                             : variants(family, collective, topology.ranks());
  });
}

}  // namespace meshccl
