#include "topo/topology.h"

#include <algorithm>

namespace meshccl {
namespace {

// Rounded from timings of forced algorithms at two ranks, on the machine of docs/performance.md.
constexpr Link kSharedMemory{.latency = 0.3e-6, .per_message = 0.1e-6, .seconds_per_byte = 35e-12};
constexpr double kCpuReduceSecondsPerByte = 20e-12;

// Estimates, not measurements. Those for host memory and a shared GPU, where a round costs a
// switch between processes, are rounded from timings of hand-written kernels on an H200.
constexpr Link kTcp{.latency = 20e-6, .per_message = 5e-6, .seconds_per_byte = 350e-12};
constexpr Link kNcclMessages{.latency = 25e-6, .per_message = 1e-6, .seconds_per_byte = 20e-12};
constexpr Link kPeerMemory{.latency = 2.5e-6, .per_message = 0.2e-6, .seconds_per_byte = 5e-12};
constexpr Link kHostMemory{.latency = 5e-6, .per_message = 0.5e-6, .seconds_per_byte = 50e-12};
constexpr Link kSharedGpu{.latency = 300e-6, .per_message = 0.2e-6, .seconds_per_byte = 15e-12};
constexpr double kGpuReduceSecondsPerByte = 2e-12;

// Published for all-reduce on 8 H100s with NVSwitch: 15 µs, and 480 GB/s.
constexpr Link kNcclOnNvswitch{.latency = 15e-6, .seconds_per_byte = 1 / 480e9};

Link link_of(Fabric fabric) {
  if (fabric == Fabric::host_memory) return kHostMemory;
  return fabric == Fabric::shared_gpu ? kSharedGpu : kPeerMemory;
}

}  // namespace

bool Topology::spans_hosts() const {
  return std::ranges::any_of(host_of_rank, [](int host) { return host != 0; });
}

std::vector<int> Topology::ranks_beside(int rank) const {
  std::vector<int> beside;
  for (int other = 0; other < ranks(); ++other) {
    if (same_host(rank, other)) beside.push_back(other);
  }
  return beside;
}

Topology cpu_topology(std::vector<int> host_of_rank) {
  return {std::move(host_of_rank), kSharedMemory, kTcp, kCpuReduceSecondsPerByte};
}

Topology gpu_topology(Fabric fabric, std::vector<int> host_of_rank) {
  Topology topology{std::move(host_of_rank), link_of(fabric), kNcclMessages,
                    kGpuReduceSecondsPerByte};
  topology.nccl = kNcclOnNvswitch;
  if (fabric != Fabric::nvswitch) topology.nccl.seconds_per_byte = topology.local.seconds_per_byte;
  // Across hosts our schedules run on its transport, with launches for each round.
  if (topology.spans_hosts()) topology.nccl.latency = kNcclMessages.latency;
  topology.nccl_may_win = fabric == Fabric::nvswitch || topology.spans_hosts();
  return topology;
}

}  // namespace meshccl
