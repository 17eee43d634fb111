// Puts schedules through the verifier, for test_verifier.py.
//
//   verify_tool all RANKS      verifies every algorithm, and prints each collective and spec
//   verify_tool plant MISTAKE  plants a mistake in sound plans, and prints the flaw that is found
#include <array>
#include <iostream>
#include <map>

#include "cuda/program.h"
#include "schedule/catalogue.h"
#include "schedule/verifier.h"
#include "two_rings.h"

using namespace meshccl;
using enum Collective;

namespace {

using Schedules = std::vector<Schedule>;
using Plans = std::vector<Plan>;

Schedules schedules_of(const Spec& spec, const Problem& problem) {
  Schedules schedules;
  for (int rank = 0; rank < problem.ranks; ++rank) {
    schedules.push_back(build_schedule(spec, problem, rank));
  }
  return schedules;
}

Plans plans_of(const Schedules& schedules, const Problem& problem, bool premultiply) {
  Plans plans;
  for (const Schedule& schedule : schedules)
    plans.push_back(make_plan(schedule, problem, premultiply));
  return plans;
}

void verify_fully(const Schedules& schedules, const Problem& problem) {
  for (const bool premultiply : {false, true}) {
    if (premultiply && !reduces(problem.collective)) continue;
    const Plans plans = plans_of(schedules, problem, premultiply);
    verify(plans, premultiply);
    if (problem.ranks > device::kMaxRanks) continue;
    for (const Plan& plan : plans) cuda::pack_program(plan, true);  // throws if it does not fit
  }
}

void verify_all(int ranks) {
  for (const std::string_view name : kCollectiveNames) {
    const Collective collective = collective_named(name);
    for (const Spec& spec : all_algorithms(collective, ranks)) {
      std::cout << name << ' ' << spec.text() << std::endl;  // NOLINT(performance-avoid-endl)
      for (int root = 0; root < (has_root(collective) ? ranks : 1); ++root) {
        const Problem problem{collective, ranks, root};
        verify_fully(schedules_of(spec, problem), problem);
      }
    }
  }
  for (const Collective collective : {all_reduce, all_gather, reduce_scatter}) {
    Schedules schedules;
    for (int rank = 0; rank < ranks; ++rank)
      schedules.push_back(two_rings(collective, rank, ranks));
    verify_fully(schedules, {collective, ranks});
  }
}

struct Mistake {
  Collective collective;
  std::string spec;
  void (*in_schedules)(Schedules&) = [](Schedules&) {};
  void (*in_plans)(Plans&) = [](Plans&) {};
  bool premultiply = false;
};

std::vector<Round>& rounds(Schedules& schedules, int rank) {
  return schedules[rank].lanes[0].rounds;
}

Step& first_combine(Plans& plans, int round) {
  return plans[1].lanes[0][round].combines[0];
}

// On four ranks.
std::map<std::string, Mistake> schedule_mistakes() {
  return {
      {"nothing", {all_reduce, "ring"}},
      {"wrong_block",
       {all_reduce, "ring", [](Schedules& s) { rounds(s, 1)[0].sends[0].blocks = {3}; }}},
      {"no_receiver",
       {all_gather, "direct", [](Schedules& s) { rounds(s, 1)[0].combines.pop_back(); }}},
      {"no_sender", {all_gather, "ring", [](Schedules& s) { rounds(s, 1)[0].sends.clear(); }}},
      {"receive_before_send",
       {barrier, "direct",
        [](Schedules& s) {
          for (int rank = 0; rank < 4; ++rank) {
            const Round both = rounds(s, rank)[0];
            rounds(s, rank) = {{{}, both.combines}, {both.sends, {}}};
          }
        }}},
      {"two_messages", {all_gather, "ring", [](Schedules& s) { rounds(s, 1)[0].send(2, {1}); }}},
      {"send_to_self", {all_gather, "ring", [](Schedules& s) { rounds(s, 1)[0].send(1, {1}); }}},
      {"block_not_held",
       {all_gather, "ring", [](Schedules& s) { rounds(s, 1)[0].sends[0].blocks = {3}; }}},
      {"round_short_on_one", {all_gather, "ring", [](Schedules& s) { rounds(s, 1).pop_back(); }}},
      {"round_short_on_all",
       {all_gather, "ring",
        [](Schedules& s) {
          for (Schedule& one : s) one.lanes[0].rounds.pop_back();
        }}},
      {"leaky_barrier",
       {barrier, "recursive_doubling",
        [](Schedules& s) {
          for (Schedule& one : s) one.lanes[0].rounds.pop_back();
        }}},
      {"copy_for_reduce",
       {reduce_scatter, "ring",
        [](Schedules& s) { std::erase(rounds(s, 1)[0].combines[0].sources, 1); }}},
      {"counted_twice",
       {reduce_scatter, "ring",
        [](Schedules& s) { rounds(s, 1)[0].combines[0].sources.push_back(1); }}},
      {"operands_swapped",
       {all_reduce, "recursive_doubling",
        [](Schedules& s) { rounds(s, 1)[1].combines[0].sources = {3, 1}; }}},
      {"two_writers",
       {all_reduce, "ring",
        [](Schedules& s) {
          std::vector<Combine>& combines = rounds(s, 1)[0].combines;
          combines.push_back({combines[0].blocks, {1}});
        }}},
      {"too_many_peers",
       {all_gather, "direct",
        [](Schedules& s) {
          for (Schedule& one : s) one.lanes[0].degree = 1;
        }}},
      {"too_wide",
       {all_gather, "halving_doubling",
        [](Schedules& s) {
          for (Schedule& one : s) one.lanes[0].width = 1;
        }}},
  };
}

std::map<std::string, Mistake> plan_mistakes() {
  const auto in_plans = [](Collective collective, const char* spec, void (*plant)(Plans&)) {
    return Mistake{.collective = collective, .spec = spec, .in_plans = plant};
  };
  Mistake not_premultiplied = in_plans(
      reduce, "tree", [](Plans& p) { first_combine(p, 0).moves[0].scaling = Scaling::none; });
  not_premultiplied.premultiply = true;
  return {
      {"writes_input",
       in_plans(reduce_scatter, "ring",
                [](Plans& p) { first_combine(p, 0).moves[0].to = {Buffer::input}; })},
      {"overwrites_while_sending",
       in_plans(all_reduce, "direct(shots=1)",
                [](Plans& p) { first_combine(p, 0).overwrites_sent = false; })},
      {"false_reply",
       in_plans(all_gather, "ring", [](Plans& p) { first_combine(p, 1).replies = {0}; })},
      {"averaged_early",
       in_plans(reduce_scatter, "ring",
                [](Plans& p) { first_combine(p, 0).moves[0].scaling = Scaling::last_combine; })},
      {"not_premultiplied", not_premultiplied},
  };
}

void plant(const std::string& name) {
  constexpr std::array kFlawNames{"malformed", "unmatched",     "deadlock", "race",
                                  "undefined", "input_changed", "missing",  "duplicated",
                                  "misscaled", "order_differs"};
  std::map<std::string, Mistake> mistakes = schedule_mistakes();
  mistakes.merge(plan_mistakes());
  const Mistake& mistake = mistakes.at(name);
  const Problem problem{mistake.collective, 4};
  Schedules schedules = schedules_of(parse_algorithm(mistake.spec), problem);
  mistake.in_schedules(schedules);
  Plans plans = plans_of(schedules, problem, mistake.premultiply);
  mistake.in_plans(plans);
  try {
    verify(plans, mistake.premultiply);
    std::cout << "none\n";
  } catch (const FlawedPlan& flawed) {
    std::cout << kFlawNames[static_cast<size_t>(flawed.flaw())] << '\n' << flawed.what() << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) return 2;
  if (std::string_view(arguments[1]) == "all") {
    verify_all(std::stoi(arguments[2]));
  } else {
    plant(arguments[2]);
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
