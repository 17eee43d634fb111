#include "torch/planning.h"

#include <pybind11/stl.h>

#include "base/error.h"
#include "schedule/cost.h"
#include "schedule/messages.h"

namespace meshccl {
namespace {

Device device_for(bool on_gpu) {
  return on_gpu ? Device::cuda : Device::cpu;
}

std::vector<std::string> texts_of(const Specs& specs) {
  std::vector<std::string> texts;
  for (const Spec& spec : specs) texts.push_back(spec.text());
  return texts;
}

Topology planned_topology(const Cluster& cluster, int ranks, Device device) {
  std::vector<Seat> seats = seats_in(cluster, ranks, device);
  const Fabric of_gpus = seats.back().host > 0 ? Fabric::nccl : Fabric::peer_memory;
  return {std::move(seats), device == Device::cuda ? of_gpus : Fabric::cpu_memory, cluster.network};
}

Problem checked(Problem problem) {
  check(problem);
  return problem;
}

// One call on one topology.
class Planner {
 public:
  Planner(std::string_view collective, int ranks, int root, size_t bytes, bool on_gpu,
          const Cluster* cluster)
      : problem_(checked({collective_named(collective), ranks, root})),
        bytes_(bytes),
        device_(device_for(on_gpu)),
        topology_(planned_topology(cluster != nullptr ? *cluster : Cluster{}, ranks, device_)) {}

  std::string choose() { return prices().specs()[prices().cheapest(bytes_)].text(); }

  std::string spell(std::string_view algorithm) const { return fitted(algorithm).text(); }

  std::vector<std::string> candidates() const {
    return texts_of(candidate_algorithms(problem_.collective, topology_));
  }

  double seconds(std::string_view algorithm) const {
    const Spec spec = fitted(algorithm);
    const Cost* known = prices_ && problem_.root == 0 ? prices_->find(spec) : nullptr;
    return (known != nullptr ? *known : price(spec, problem_, topology_)).seconds(bytes_);
  }

  double least_seconds() const { return lower_bound(problem_, topology_).seconds(bytes_); }

  auto messages(std::string_view algorithm) const {
    std::vector<std::vector<std::tuple<int, int, size_t>>> rounds;
    for (const auto& round : list_messages(fitted(algorithm), problem_, topology_, bytes_)) {
      auto& listed = rounds.emplace_back();
      for (const auto& [source, target, length] : round)
        listed.emplace_back(source, target, length);
    }
    return rounds;
  }

  size_t count_messages(std::string_view algorithm) const {
    return estimate_messages(fitted(algorithm), problem_, topology_);
  }

  // The ranks of each host, as they are placed.
  std::vector<std::vector<int>> hosts() const {
    const Placement& placement = topology_.placement();
    std::vector<std::vector<int>> ranks(placement.hosts.count());
    for (int place = 0; place < problem_.ranks; ++place) {
      ranks[placement.hosts.run_of(place)].push_back(placement.rank_at[place]);
    }
    return ranks;
  }

 private:
  const PriceList& prices() {
    if (!prices_) prices_.emplace(problem_.collective, topology_);
    return *prices_;
  }

  Spec fitted(std::string_view algorithm) const {
    Spec spec = fit(parse_algorithm(algorithm), problem_.collective, topology_);
    require(runs_on(spec, device_), spec.text(),
            " serves CUDA tensors alone; pass device=\"cuda\"");
    return spec;
  }

  Problem problem_;
  size_t bytes_;
  Device device_;
  Topology topology_;
  std::optional<PriceList> prices_;
};

}  // namespace

void bind_planning(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def(
      "algorithms",
      [](std::string_view collective, int ranks, bool on_gpu) {
        return texts_of(all_algorithms(collective_named(collective), ranks, device_for(on_gpu)));
      },
      without_gil);
  module.def("check_algorithm", [](std::string_view text) { parse_algorithm(text); });
  pybind11::class_<Planner>(module, "Planner")
      .def(pybind11::init<std::string_view, int, int, size_t, bool, const Cluster*>())
      .def("choose", &Planner::choose, without_gil)
      .def("spell", &Planner::spell)
      .def("candidates", &Planner::candidates)
      .def("seconds", &Planner::seconds, without_gil)
      .def("least_seconds", &Planner::least_seconds)
      .def("messages", &Planner::messages, without_gil)
      .def("count_messages", &Planner::count_messages, without_gil)
      .def("hosts", &Planner::hosts);
}

}  // namespace meshccl
