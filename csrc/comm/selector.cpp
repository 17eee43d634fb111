#include "comm/selector.h"

#include "base/error.h"

namespace meshccl {

Selector::Selector(Device device, Topology topology, int rank, const Settings& settings)
    : device_(device), topology_(std::move(topology)), rank_(rank) {
  for (size_t collective = 0; collective < menus_.size(); ++collective) {
    Menu& menu = menus_[collective];
    for (const Spec& spec : settings.algorithms[collective]) {
      if (!runs_on(spec, device)) continue;
      try {
        menu.from_environment = menu.add(fit(spec, static_cast<Collective>(collective), topology_));
        break;
      } catch (const UsageError&) {
        continue;  // it may be meant for a group of another size
      }
    }
  }
}

Job Selector::prepare(Call call, const Spec* forced) {
  const size_t bytes = vector_bytes(call, topology_.ranks());
  const Limits limits{call.has_splits, {}};
  return prepare(std::move(call), forced, {bytes, limits});
}

Job Selector::prepare(Call call, const Spec* forced, const Terms& terms) {
  const Problem problem{call.collective, topology_.ranks(), call.root};
  check(problem);

  const std::scoped_lock lock(mutex_);
  auto& [spec, plans] = choose(call.collective, forced, terms);
  // A direct all-to-all never needs the sizes, so some of its ranks may pass splits and others not.
  const bool sizes_are_shared =
      call.collective != Collective::all_to_all || (!call.has_splits && spec.name() != "direct");
  const Signature signature = sign(call, device_, problem.ranks, spec.text(), sizes_are_shared);
  if (!has_schedule(spec)) return {std::move(call), nullptr, signature};

  const std::pair key{call.root, call.premultiplies};
  auto plan = plans.find(key);
  if (plan == plans.end()) {
    const Schedule schedule = build_schedule(spec, problem, topology_, rank_);
    plan = plans.emplace(key, make_plan(schedule, problem, call.premultiplies)).first;
  }
  return {std::move(call), &plan->second, signature, sizes_are_shared};
}

Selector::Algorithm& Selector::choose(Collective collective, const Spec* forced,
                                      const Terms& terms) {
  const auto can_serve = [&](const Algorithm& algorithm) {
    return terms.limits.refusal(algorithm.spec).empty();
  };
  Menu& menu = menus_[static_cast<size_t>(collective)];
  if (forced != nullptr) {
    auto known = menu.forced.find(forced->text());
    if (known == menu.forced.end()) {
      const bool applies = implements(*forced, collective) && runs_on(*forced, device_);
      Algorithm* algorithm = applies ? menu.add(fit(*forced, collective, topology_)) : nullptr;
      known = menu.forced.emplace(forced->text(), algorithm).first;
    }
    if (Algorithm* algorithm = known->second) {
      require(can_serve(*algorithm), name_of(collective), ": cannot use the algorithm ",
              forced->text(), ": ", terms.limits.refusal(*forced), "; choose another");
      return *algorithm;
    }
  }
  if (menu.from_environment != nullptr && can_serve(*menu.from_environment))
    return *menu.from_environment;

  if (!menu.prices) {
    menu.prices = std::make_unique<PriceList>(collective, topology_);
    for (const Spec& spec : menu.prices->specs()) menu.priced.push_back(menu.add(spec));
  }
  return *menu.priced[menu.prices->cheapest(terms.bytes, terms.limits)];
}

}  // namespace meshccl
