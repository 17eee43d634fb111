#include "schedule/cost.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/numbers.h"
#include "schedule/sample.h"

namespace meshccl {
namespace {

using enum Collective;

// What one rank's messages, in one direction, cost before their bytes.
struct StartUp {
  double latency = 0;
  double per_message = 0;

  void add(const Route& route) {
    latency = std::max(latency, route.latency);
    per_message += route.per_message;
  }

  double seconds() const { return latency + per_message; }
};

// All that a price depends on in one rank's round. A large group's schedules would not fit in
// memory.
struct Outline {
  struct Message {
    int peer;
    int blocks;
  };

  std::vector<Message> sent;
  std::vector<Message> received;
  int reduced_blocks = 0;

  void add(const Round& round, int rank) {
    for (const Send& send : round.sends) {
      for (const int peer : send.peers) sent.push_back({peer, count_of(send.blocks)});
    }
    for (const Combine& combine : round.combines) {
      reduced_blocks += (count_of(combine.sources) - 1) * count_of(combine.blocks);
      for (const int source : combine.sources) {
        if (source != rank) received.push_back({source, count_of(combine.blocks)});
      }
    }
  }
};

// Prices rounds one after another, in blocks rather than bytes.
class Meter {
 public:
  Meter(const Topology& topology, const Sample& sample)
      : topology_(topology), sample_(sample), blocks_on_wire_(topology.wire_count()) {}

  void add(int rank, const Outline& round) {
    StartUp sending;
    for (const auto [peer, blocks] : round.sent) {
      topology_.find_route(rank, peer, route_);
      sending.add(route_);
      load(route_.leaving, rank, blocks);
    }
    StartUp receiving;
    for (const auto [peer, blocks] : round.received) {
      topology_.find_route(peer, rank, route_);
      receiving.add(route_);
      load(route_.arriving, rank, blocks);
    }
    start_up_ = std::max({start_up_, sending.seconds(), receiving.seconds()});
    reduced_blocks_ = std::max(reduced_blocks_, round.reduced_blocks);
  }

  Cost finish_round() {
    double busiest = 0;
    for (const int wire : loaded_) {
      const double blocks = std::exchange(blocks_on_wire_[wire], 0);
      busiest = std::max(busiest, blocks * topology_.wire(wire).seconds_per_byte);
    }
    loaded_.clear();
    const double reducing =
        std::exchange(reduced_blocks_, 0) * topology_.medium().reduce_seconds_per_byte;
    return {std::exchange(start_up_, 0), busiest + reducing};
  }

 private:
  void load(std::span<const int> wires, int rank, int blocks) {
    for (const int wire : wires) {
      if (blocks_on_wire_[wire] == 0) loaded_.push_back(wire);
      blocks_on_wire_[wire] += sample_.weight(rank, wire) * blocks;
    }
  }

  const Topology& topology_;
  const Sample& sample_;
  Route route_;
  std::vector<double> blocks_on_wire_;
  std::vector<int> loaded_;
  double start_up_ = 0;
  int reduced_blocks_ = 0;
};

// The bytes that must cross the border of a part of the group, one way, for each of the vector's.
double share_to_cross(const Problem& problem, int ranks_inside) {
  const double outside = 1 - 1.0 * ranks_inside / problem.ranks;
  if (problem.collective == barrier) return 0;
  if (problem.collective == all_to_all) return ranks_inside * outside;
  return is_cut_freely(problem.collective) ? 1 : outside;
}

// In an all-reduce, each element takes 2 (parts - 1) messages between the parts.
double seconds_per_byte_between_hosts(const Problem& problem, const Topology& topology) {
  const Placement& placement = topology.placement();
  const Partition& hosts = placement.hosts;
  if (hosts.count() == 1) return 0;
  const bool is_root_alone = has_root(problem.collective) && !is_cut_freely(problem.collective);
  double slowest = 0;
  double total_speed = 0;
  for (int host = 0; host < hosts.count(); ++host) {
    if (is_root_alone && host != hosts.run_of(placement.place_of[problem.root])) continue;
    const double of_host =
        topology.least_seconds_per_byte_off_host(placement.rank_at[hosts.first(host)]);
    slowest = std::max(slowest, share_to_cross(problem, hosts.size(host)) * of_host);
    total_speed += 1 / of_host;
  }
  const int messages = problem.collective == all_reduce ? 2 * (hosts.count() - 1) : 0;
  return std::max(slowest, messages / total_speed);
}

double seconds_per_byte_to_move(const Problem& problem, const Topology& topology, double of_rank) {
  const double share =
      problem.collective == all_reduce ? 2 - 2.0 / problem.ranks : share_to_cross(problem, 1);
  return std::max(share * of_rank, seconds_per_byte_between_hosts(problem, topology));
}

// Across hosts it has trees, whose hops are inside one kernel. The first few pass within its
// launch.
Cost price_nccl(const Problem& problem, const Topology& topology) {
  constexpr double kHopSeconds = 5e-6;  // an estimate, as is the next
  constexpr int kHiddenLevels = 3;
  const Link nccl = topology.nccl();
  const int levels = std::max(ceil_log2(topology.placement().hosts.count()) - kHiddenLevels, 0);
  const int hops = levels * (problem.collective == all_reduce ? 2 : 1);
  return {nccl.latency + hops * kHopSeconds,
          seconds_per_byte_to_move(problem, topology, nccl.seconds_per_byte)};
}

Cost price_on(std::span<const int> ranks, const Spec& spec, const Problem& problem,
              const Topology& topology, const Sample& sample) {
  if (!has_schedule(spec)) return price_nccl(problem, topology);
  std::vector<std::vector<Outline>> outlines;  // by rank, then by round
  Schedule schedule;
  for (const int rank : ranks) {
    schedule = build_schedule(spec, problem, topology, rank, Detail::sketch);
    std::vector<Outline>& rounds = outlines.emplace_back(schedule.lanes[0].rounds.size());
    for (const Lane& lane : schedule.lanes) {
      for (size_t round = 0; round < rounds.size(); ++round)
        rounds[round].add(lane.rounds[round], rank);
    }
  }

  const int shares = std::max(schedule.blocks, 1) * count_of(schedule.lanes);
  Meter meter(topology, sample);
  // Where the sample sits a round out, others do what it did last. A floor may leave that out.
  const bool fills_gaps = ranks.size() == sample.ranks().size() && count_of(ranks) < problem.ranks;
  Cost cost;
  Cost once;
  for (size_t round = 0; round < outlines[0].size(); ++round) {
    for (size_t i = 0; i < outlines.size(); ++i) meter.add(ranks[i], outlines[i][round]);
    const Cost metered = meter.finish_round();
    if (metered.fixed_seconds > 0 || !fills_gaps) once = metered;
    const int repeats = schedule.lanes[0].rounds[round].repeats;
    cost.fixed_seconds += repeats * once.fixed_seconds;
    cost.seconds_per_byte += repeats * once.seconds_per_byte / shares;
  }
  return cost;
}

}  // namespace

Cost price(const Spec& spec, const Problem& problem, const Topology& topology) {
  const Sample sample(topology, problem.root);
  return price_on(sample.ranks(), spec, problem, topology, sample);
}

// A rank may send many messages in a round, but each at most doubles the ranks that have heard.
Cost lower_bound(const Problem& problem, const Topology& topology) {
  const int ranks = problem.ranks;
  if (ranks == 1) return {};
  const Medium& medium = topology.medium();
  const double latency = topology.spans_hosts() ? medium.network.latency : medium.local.latency;
  double of_rank = std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < ranks; ++rank) {
    of_rank = std::min(of_rank, topology.least_seconds_per_byte(rank));
  }
  const double reduced = reduces(problem.collective) ? 1 - 1.0 / ranks : 0;
  return {latency + ceil_log2(ranks) * medium.local.per_message,
          seconds_per_byte_to_move(problem, topology, of_rank) +
              reduced * medium.reduce_seconds_per_byte};
}

std::string_view Limits::refusal(const Spec& spec) const {
  if (has_splits && !serves_splits(spec)) {
    return "it forwards blocks, whose sizes the ranks do not know in a call with split sizes or "
           "lists";
  }
  if (needs_one_step_sum && !sums_in_one_step(spec)) {
    return "MESHCCL_REPRODUCIBLE is set, and only direct sums in one step, in rank order";
  }
  return has_schedule(spec) ? "" : nccl_refusal;
}

PriceList::PriceList(Specs specs, Collective collective, const Topology& topology)
    : specs_(std::move(specs)), problem_{collective, topology.ranks()}, topology_(topology) {
  constexpr size_t kRanksForFloor = 4;
  const Sample sample(topology, problem_.root);
  const auto few = std::span(sample.ranks()).first(std::min(sample.ranks().size(), kRanksForFloor));
  for (const Spec& spec : specs_) {
    entries_.push_back(
        {price_on(few, spec, problem_, topology, sample), few.size() < sample.ranks().size()});
  }
}

size_t PriceList::cheapest(size_t bytes, const Limits& limits) {
  if (limits.has_splits) bytes = 0;  // the ranks' sizes differ, and they must choose alike
  const Question question{bytes, limits.has_splits, limits.needs_one_step_sum,
                          limits.nccl_refusal.empty()};
  if (question != last_question_) {
    last_answer_ = search(bytes, limits);
    last_question_ = question;
  }
  return last_answer_;
}

size_t PriceList::search(size_t bytes, const Limits& limits) {
  while (true) {
    size_t best = 0;
    float least = std::numeric_limits<float>::infinity();
    for (size_t index = 0; index < specs_.size(); ++index) {
      // Rounded, so that of two that cost the same the first is chosen.
      const auto seconds = static_cast<float>(entries_[index].cost.seconds(bytes));
      if (seconds >= least || !limits.refusal(specs_[index]).empty()) continue;
      best = index;
      least = seconds;
    }
    if (!entries_[best].is_floor) return best;
    entries_[best] = {price(specs_[best], problem_, topology_), false};
  }
}

}  // namespace meshccl
