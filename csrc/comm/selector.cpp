#include "comm/selector.h"

#include "base/error.h"

namespace meshccl {

Selector::Selector(Device device, Topology topology, int rank, const Settings& settings)
    : device_(device), topology_(std::move(topology)), rank_(rank) {
  for (size_t collective = 0; collective < menus_.size(); ++collective) {
    Menu& menu = menus_[collective];
    for (const Spec& spec : settings.algorithms[collective]) {
      try {
        menu.from_environment =
            menu.add(fit(spec, static_cast<Collective>(collective), topology_.ranks()));
        break;
      } catch (const UsageError&) {
        continue;  // it may be meant for a group of another size
      }
    }
  }
}

Job Selector::prepare(Call call, const Spec* forced) {
  const Problem problem{call.collective, topology_.ranks(), call.root};
  check(problem);

  const std::scoped_lock lock(mutex_);
  auto& [spec, plans] = choose(call, forced);
  const std::pair key{call.root, call.premultiplies};
  auto plan = plans.find(key);
  if (plan == plans.end()) {
    const Schedule schedule = build_schedule(spec, problem, rank_);
    plan = plans.emplace(key, make_plan(schedule, problem, call.premultiplies)).first;
  }
  const Signature signature = sign(call, device_, problem.ranks, spec.text());
  return {std::move(call), &plan->second, signature};
}

Selector::Algorithm& Selector::choose(const Call& call, const Spec* forced) {
  const int ranks = topology_.ranks();
  Menu& menu = menus_[static_cast<size_t>(call.collective)];
  if (forced != nullptr) {
    auto known = menu.forced.find(forced->text());
    if (known == menu.forced.end()) {
      const bool applies = implements(*forced, call.collective);
      Algorithm* algorithm = applies ? menu.add(fit(*forced, call.collective, ranks)) : nullptr;
      known = menu.forced.emplace(forced->text(), algorithm).first;
    }
    if (known->second != nullptr) return *known->second;
  }
  if (menu.from_environment != nullptr) return *menu.from_environment;

  if (!menu.prices) {
    menu.prices = std::make_unique<PriceList>(call.collective, topology_);
    for (const Spec& spec : menu.prices->specs()) menu.priced.push_back(menu.add(spec));
  }
  return *menu.priced[menu.prices->cheapest(vector_bytes(call, ranks))];
}

}  // namespace meshccl
