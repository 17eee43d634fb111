#include "topo/detect.h"

#include <map>

#include "base/numbers.h"
#include "topo/cpu_tree.h"
#include "topo/link_speeds.h"
#include "topo/nics.h"
#include "topo/nvml_gpus.h"

namespace meshccl {
namespace {

// Empty unless it is one of NVIDIA's GPUs: a server's console has a display controller too.
sysfs::Path folder_of_gpu(const sysfs::Path& root, const std::string& bus_id) {
  constexpr int kDisplayClass = 0x03;
  constexpr int kNvidia = 0x10de;
  const sysfs::Path link = root / "sys/bus/pci/devices" / bus_id;
  const bool is_gpu = sysfs::read_integer(link / "class").value_or(0) >> 16 == kDisplayClass &&
                      sysfs::read_integer(link / "vendor") == kNvidia;
  return is_gpu ? sysfs::resolve(link) : sysfs::Path();
}

// In the order of their addresses, which is nvidia-smi's.
std::vector<nvml::GpuReport> gpus_by_pci_class(const sysfs::Path& root) {
  std::vector<nvml::GpuReport> gpus;
  for (const std::string& name : sysfs::names_in(root / "sys/bus/pci/devices")) {
    const sysfs::Path folder = folder_of_gpu(root, name);
    if (folder.empty() || !sysfs::resolve(folder / "physfn").empty()) continue;
    const Part gpu{.kind = PartKind::gpu, .number = count_of(gpus), .bus_id = normal_bus_id(name)};
    gpus.push_back({.part = gpu});
  }
  return gpus;
}

// -1 for a GPU that NVML does not list, or a CPU. Switches whose addresses are hidden become one.
int part_at_link_end(Machine& machine, const nvml::LinkEnd& end) {
  if (!end.is_switch && end.bus_id.empty()) return -1;
  const PartKind kind = end.is_switch ? PartKind::nvswitch : PartKind::gpu;
  for (int index = 0; index < count_of(machine.parts); ++index) {
    const Part& part = machine.parts[index];
    if (part.kind == kind && part.bus_id == end.bus_id) return index;
  }
  if (!end.is_switch) return -1;
  machine.parts.push_back({.kind = kind, .parent = 0, .bus_id = end.bus_id});
  return count_of(machine.parts) - 1;
}

void add_nvlinks_of(Machine& machine, int gpu, const nvml::GpuReport& report) {
  std::map<int, int> counts;
  for (const nvml::LinkEnd& end : report.links) ++counts[part_at_link_end(machine, end)];
  for (const auto& [peer, count] : counts) {
    // Two GPUs both report their links, and switches come after all GPUs.
    if (peer <= gpu) continue;
    machine.nvlinks.push_back({gpu, peer, count, count * nvlink_bytes_per_second(report.sm)});
  }
}

}  // namespace

Machine detect_cpus(const std::filesystem::path& root) {
  Machine machine = read_cpu_tree(root);
  for (const FoundDevice& nic : find_nics(root)) add_to_numa_node(machine, nic);
  return machine;
}

Machine detect_machine(const std::filesystem::path& root) {
  Machine machine = read_cpu_tree(root);
  std::vector<nvml::GpuReport> gpus = nvml::report_gpus();
  if (gpus.empty()) gpus = gpus_by_pci_class(root);

  std::vector<int> gpu_parts;
  gpu_parts.reserve(gpus.size());
  for (const nvml::GpuReport& gpu : gpus) {
    gpu_parts.push_back(add_to_pci_tree(machine, {gpu.part, folder_of_gpu(root, gpu.part.bus_id)}));
  }
  for (const FoundDevice& nic : find_nics(root)) add_to_pci_tree(machine, nic);
  for (size_t gpu = 0; gpu < gpus.size(); ++gpu) add_nvlinks_of(machine, gpu_parts[gpu], gpus[gpu]);
  forget_nominal_speeds(machine);
  return machine;
}

}  // namespace meshccl
