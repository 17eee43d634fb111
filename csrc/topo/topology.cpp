#include "topo/topology.h"

#include <algorithm>

namespace meshccl {
namespace {

// Rounded from timings of forced algorithms at two ranks, on the machine of docs/performance.md.
constexpr Link kSharedMemory{.latency = 0.3e-6, .per_message = 0.1e-6, .seconds_per_byte = 35e-12};
constexpr double kCpuReduceSecondsPerByte = 20e-12;

// Estimates, not measurements: TCP on 25 Gbit/s Ethernet, and NVLink.
constexpr Link kTcp{.latency = 20e-6, .per_message = 5e-6, .seconds_per_byte = 350e-12};
constexpr Link kPeerMemory{.latency = 2.5e-6, .per_message = 0.2e-6, .seconds_per_byte = 8e-12};
constexpr double kGpuReduceSecondsPerByte = 2e-12;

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

Topology typical_topology(Device device, std::vector<int> host_of_rank) {
  if (device == Device::cuda) {
    return {std::move(host_of_rank), kPeerMemory, kTcp, kGpuReduceSecondsPerByte};
  }
  return {std::move(host_of_rank), kSharedMemory, kTcp, kCpuReduceSecondsPerByte};
}

}  // namespace meshccl
