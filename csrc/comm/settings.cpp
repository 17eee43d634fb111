#include "comm/settings.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "base/error.h"
#include "base/text.h"

namespace meshccl {
namespace {

constexpr std::array<std::string_view, 3> kTransportNames{"auto", "shm", "tcp"};

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return trim(value != nullptr ? value : "");
}

// `SPEC`, or `collective:SPEC`, which comes before any without a collective.
void add_algorithm(std::string_view entry, Settings& settings) {
  const size_t colon = entry.find(':');
  if (colon == std::string_view::npos) {
    const Spec spec = parse_algorithm(entry);
    for (const std::string_view name : kCollectiveNames) {
      const Collective collective = collective_named(name);
      if (implements(spec, collective)) {
        settings.algorithms[static_cast<size_t>(collective)].push_back(spec);
      }
    }
    return;
  }
  const Collective collective = collective_named(trim(entry.substr(0, colon)));
  const Spec spec = parse_algorithm(entry.substr(colon + 1));
  require(implements(spec, collective), spec.text(), " does not implement ", name_of(collective),
          "; meshccl.algorithms() lists those that do");
  std::vector<Spec>& specs = settings.algorithms[static_cast<size_t>(collective)];
  specs.insert(specs.begin(), spec);
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  try {
    for (const std::string_view entry : split(variable("MESHCCL_ALGO"), ';')) {
      if (!entry.empty()) add_algorithm(entry, settings);
    }
  } catch (const UsageError& error) {
    throw UsageError(concat("MESHCCL_ALGO: ", error.what()));
  }

  if (const std::string_view name = variable("MESHCCL_TRANSPORT"); !name.empty()) {
    const auto* found = std::ranges::find(kTransportNames, name);
    require(found != kTransportNames.end(), "MESHCCL_TRANSPORT is '", name, "'; choose one of ",
            join(kTransportNames, ", "));
    settings.transport = static_cast<Transport>(found - kTransportNames.begin());
  }

  for (const char* name : {"MESHCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"}) {
    if (!settings.interfaces.empty()) break;
    settings.interfaces = variable(name);
    settings.interfaces_variable = name;
  }

  const std::string_view local_ranks = variable("LOCAL_WORLD_SIZE");
  std::from_chars(local_ranks.begin(), local_ranks.end(), settings.local_ranks);
  return settings;
}

std::string Settings::shared_part() const {
  std::vector<std::string> entries;
  for (size_t collective = 0; collective < algorithms.size(); ++collective) {
    for (const Spec& spec : algorithms[collective]) {
      entries.push_back(concat(kCollectiveNames[collective], ":", spec.text()));
    }
  }
  return concat("MESHCCL_TRANSPORT=", kTransportNames[static_cast<size_t>(transport)],
                " MESHCCL_ALGO='", join(entries, ";"), "'");
}

}  // namespace meshccl
