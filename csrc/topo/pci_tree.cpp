#include "topo/pci_tree.h"

#include <algorithm>

#include "base/numbers.h"
#include "topo/detect.h"
#include "topo/link_speeds.h"

namespace meshccl {
namespace {

bool is_pci_function(const sysfs::Path& folder) {
  return !normal_bus_id(folder.filename().native()).empty();
}

// Where the kernel names no node, the only one that has CPUs, or else the host.
int numa_node_above(const Machine& machine, const sysfs::Path& folder) {
  const auto number = folder.empty() ? std::nullopt : sysfs::read_integer(folder / "numa_node");
  std::vector<int> with_cpus;
  for (int index = 0; index < count_of(machine.parts); ++index) {
    const Part& part = machine.parts[index];
    if (part.kind != PartKind::numa_node) continue;
    if (part.number == number) return index;
    if (!part.cpus.empty()) with_cpus.push_back(index);
  }
  return with_cpus.size() == 1 ? with_cpus[0] : 0;
}

// The most that both ends can do. The current speed would mislead: an idle GPU slows its link.
double uplink_bytes_per_second(const sysfs::Path& folder) {
  const auto speed_of = [](const sysfs::Path& end) {
    return sysfs::leading_number(sysfs::read(end / "max_link_speed"));
  };
  const auto lanes_of = [](const sysfs::Path& end) {
    return sysfs::read_integer(end / "max_link_width").value_or(0);
  };
  const auto least_known = [](auto own, auto port) { return port > 0 ? std::min(own, port) : own; };
  const sysfs::Path port = folder.parent_path();
  return pcie_bytes_per_second(least_known(speed_of(folder), speed_of(port)),
                               least_known(lanes_of(folder), lanes_of(port)));
}

int add_part(Machine& machine, Part part, int parent) {
  part.parent = parent;
  machine.parts.push_back(std::move(part));
  return count_of(machine.parts) - 1;
}

int add_bridge_once(Machine& machine, const Part& bridge, int parent) {
  for (int index = 0; index < count_of(machine.parts); ++index) {
    const Part& part = machine.parts[index];
    const bool is_same = part.kind == bridge.kind && part.parent == parent &&
                         part.name == bridge.name && part.bus_id == bridge.bus_id;
    if (is_same) return index;
  }
  return add_part(machine, bridge, parent);
}

}  // namespace

int add_to_numa_node(Machine& machine, const FoundDevice& device) {
  return add_part(machine, device.part, numa_node_above(machine, device.folder));
}

int add_to_pci_tree(Machine& machine, const FoundDevice& device) {
  if (device.folder.empty()) return add_to_numa_node(machine, device);

  std::vector<sysfs::Path> bridges;
  sysfs::Path above = device.folder.parent_path();
  for (; is_pci_function(above); above = above.parent_path()) bridges.push_back(above);
  std::ranges::reverse(bridges);

  int parent = numa_node_above(machine, device.folder);
  if (const std::string name = above.filename(); name.starts_with("pci")) {
    parent = add_bridge_once(machine, {.kind = PartKind::host_bridge, .name = name}, parent);
  }
  // After the root port, each switch shows as two bridges: its upstream port, then a downstream
  // one.
  for (size_t step = 1; step < bridges.size(); step += 2) {
    const Part pci_switch{.kind = PartKind::pci_switch,
                          .bus_id = normal_bus_id(bridges[step].filename().native()),
                          .bytes_per_second = uplink_bytes_per_second(bridges[step])};
    parent = add_bridge_once(machine, pci_switch, parent);
  }
  Part part = device.part;
  if (const double speed = uplink_bytes_per_second(device.folder); speed > 0) {
    part.bytes_per_second = speed;
  }
  return add_part(machine, std::move(part), parent);
}

}  // namespace meshccl
