#include "schedule/algorithms/phases.h"

#include <limits>

namespace meshccl {
namespace {

std::string_view pace_of(const Spec& spec) {
  return spec.word("pace", {"none", "light", "barrier"});
}

Round exchange(Phase phase, int rank, int ranks) {
  Round round;
  if (phase.target != kNobody && phase.target != rank) {
    round.send(phase.target, {pair_block(rank, phase.target, ranks)});
  }
  if (phase.source != kNobody && phase.source != rank) {
    round.receive(phase.source, {pair_block(phase.source, rank, ranks)});
  }
  return round;
}

void check_pace(const Spec& spec) {
  const bool has_barriers = spec.number("barriers", 0) > 0;
  require(pace_of(spec) == "none" || !has_barriers, spec.text(),
          ": give pace or barriers, not both");
}

}  // namespace

Schedule in_phases(const Spec& spec, const Role& role, std::span<const Phase> phases) {
  const std::string_view pace = pace_of(spec);
  Lane lane{role.rank};
  for (const Phase phase : phases) {
    Lane next{.rank = role.rank, .rounds = {exchange(phase, role.rank, role.ranks)}};
    // A light barrier: a rank tells its next source that it is ready, so two never send to it at
    // once.
    if (pace == "light" && !lane.rounds.empty()) {
      lane = then(std::move(lane), without_data(reversed(next)));
    }
    lane = then(std::move(lane), std::move(next));
  }
  const int barriers =
      pace == "barrier" ? std::numeric_limits<int>::max() : spec.number("barriers", 0);
  if (barriers > 0) {
    lane = with_barriers(lane, barriers, without_data(doubling_all_reduce(role.rank, role.ranks)));
  }
  return {role.ranks, {std::move(lane)}};
}

Spec fit_pace(const Spec& spec, Collective /*collective*/, const Placement& /*placement*/) {
  return spec.without_default("pace", "none").without_default("barriers", "0");
}

Family paced_family(const std::string& name, decltype(Family::build) build,
                    decltype(Family::variants) variants) {
  return {
      .name = name,
      .collectives = {Collective::all_to_all},
      .build = build,
      .parameters = {"barriers", "pace"},
      .check = check_pace,
      .fit = fit_pace,
      .variants = variants,
  };
}

Specs at_each_pace(const std::string& name, int ranks) {
  Specs specs = with_powers_of_two(name, "barriers", ranks - 3);
  specs.insert(specs.begin(),
               {Spec(name), Spec(name, {{"pace", "light"}}), Spec(name, {{"pace", "barrier"}})});
  return specs;
}

}  // namespace meshccl
