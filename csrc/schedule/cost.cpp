#include "schedule/cost.h"

#include <algorithm>
#include <limits>
#include <map>
#include <ranges>
#include <set>

#include "base/numbers.h"
#include "schedule/binding.h"

namespace meshccl {
namespace {

constexpr int kMostPricedRanks = 32;

// Stands in for the size of a call whose ranks do not know each other's sizes.
constexpr size_t kAssumedBytes = 64 * kKiB;

// A large group is priced by the root's host and the last rank; other hosts do no more than those.
std::set<int> ranks_to_price(const Problem& problem, const Topology& topology) {
  const bool all = problem.ranks <= kMostPricedRanks;
  std::vector<int> ranks = all ? sequence(0, problem.ranks) : topology.ranks_beside(problem.root);
  if (count_of(ranks) > kMostPricedRanks) ranks.resize(kMostPricedRanks / 4);
  std::set<int> chosen(ranks.begin(), ranks.end());
  chosen.insert({problem.root, problem.ranks - 1});
  return chosen;
}

// What one rank or host sends, or what it receives, over one kind of link in one round.
struct Traffic {
  int messages = 0;
  int blocks = 0;

  void add(const Blocks& message) {
    messages += 1;
    blocks += count_of(message);
  }

  void raise_to(const Traffic& other) {
    messages = std::max(messages, other.messages);
    blocks = std::max(blocks, other.blocks);
  }
};

struct Port {
  Traffic out;
  Traffic in;
};

// The heaviest loads of one round, over all the ranks seen so far.
class RoundLoad {
 public:
  void add(int rank, const std::vector<const Round*>& lanes, const Topology& topology) {
    Port local;
    Port& network = host_ports_[topology.host_of_rank[rank]];
    const auto port = [&](int peer) -> Port& {
      return topology.same_host(rank, peer) ? local : network;
    };
    int reduced = 0;
    for (const Round* round : lanes) {
      for (const Send& send : round->sends) {
        for (const int peer : send.peers) port(peer).out.add(send.blocks);
      }
      for (const Combine& combine : round->combines) {
        reduced += (count_of(combine.sources) - 1) * count_of(combine.blocks);
        for (const int source : combine.sources) {
          if (source != rank) port(source).in.add(combine.blocks);
        }
      }
    }
    local_.raise_to(local.out);
    local_.raise_to(local.in);
    network_.raise_to(network.out);
    network_.raise_to(network.in);
    reduced_blocks_ = std::max(reduced_blocks_, reduced);
  }

  double fixed_seconds(const Topology& topology) const {
    const auto start_up = [](const Traffic& traffic, const Link& link) {
      return traffic.messages == 0 ? 0 : link.latency + link.per_message * traffic.messages;
    };
    return std::max(start_up(local_, topology.local), start_up(network_, topology.network));
  }

  double seconds_per_block_byte(const Topology& topology) const {
    return std::max(local_.blocks * topology.local.seconds_per_byte,
                    network_.blocks * topology.network.seconds_per_byte) +
           reduced_blocks_ * topology.reduce_seconds_per_byte;
  }

 private:
  std::map<int, Port> host_ports_;
  Traffic local_;
  Traffic network_;
  int reduced_blocks_ = 0;
};

// Its bandwidth is published as that of the busiest link, as nccl-tests defines it.
Cost price_nccl(const Problem& problem, const Link& link) {
  const double others = 1 - 1.0 / problem.ranks;
  const double shots = problem.collective == Collective::all_reduce ? 2 : 1;
  const double share = has_root(problem.collective) ? 1 : shots * others;
  return {link.latency, share * link.seconds_per_byte};
}

}  // namespace

Cost price(const Spec& spec, const Problem& problem, const Topology& topology) {
  if (!has_schedule(spec)) return price_nccl(problem, topology.nccl);
  std::vector<RoundLoad> loads;
  int shares = 0;  // of the vector: one for each block in each lane
  for (const int rank : ranks_to_price(problem, topology)) {
    const Schedule schedule = build_schedule(spec, problem, rank);
    shares = schedule.blocks * count_of(schedule.lanes);
    for (size_t round = 0;; ++round) {
      std::vector<const Round*> lanes;
      for (const Lane& lane : schedule.lanes) {
        if (round < lane.rounds.size()) lanes.push_back(&lane.rounds[round]);
      }
      if (lanes.empty()) break;
      if (round == loads.size()) loads.emplace_back();
      loads[round].add(rank, lanes, topology);
    }
  }
  Cost cost;
  for (const RoundLoad& load : loads) {
    cost.fixed_seconds += load.fixed_seconds(topology);
    if (shares > 0) cost.seconds_per_byte += load.seconds_per_block_byte(topology) / shares;
  }
  return cost;
}

PriceList::PriceList(Collective collective, const Topology& topology)
    : specs_(candidate_algorithms(collective, topology)), by_size_(sizes_are_shared(collective)) {
  for (const Spec& spec : specs_) {
    costs_.push_back(price(spec, {collective, topology.ranks()}, topology));
  }
}

size_t PriceList::cheapest(size_t bytes, bool allows_nccl) const {
  const auto seconds = [&](size_t index) {
    if (!allows_nccl && !has_schedule(specs_[index]))
      return std::numeric_limits<double>::infinity();
    return costs_[index].seconds(by_size_ ? bytes : kAssumedBytes);
  };
  return std::ranges::min(std::views::iota(size_t{0}, costs_.size()), {}, seconds);
}

}  // namespace meshccl
