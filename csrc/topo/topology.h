// Where the ranks of a group sit, and what it costs them to talk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace meshccl {

enum class Device : uint8_t { cpu, cuda };

struct Link {
  double latency = 0;           // α: seconds that a round waits, however many messages it has
  double per_message = 0;       // seconds that each message adds
  double seconds_per_byte = 0;  // β
};

struct Topology {
  std::vector<int> host_of_rank;       // a host is named by its lowest rank
  Link local;                          // within a host: each rank has a port of its own
  Link network;                        // between hosts: a host's ranks share one port
  double reduce_seconds_per_byte = 0;  // γ
  Link nccl{};                         // its own collectives, each as if it were one round
  bool nccl_may_win = false;           // by enough to be worth its memory

  int ranks() const { return static_cast<int>(host_of_rank.size()); }
  bool same_host(int rank, int other) const { return host_of_rank[rank] == host_of_rank[other]; }
  bool spans_hosts() const;
  std::vector<int> ranks_beside(int rank) const;  // those on its host, itself included
};

// Typical figures for CPU memory on these hosts.
Topology cpu_topology(std::vector<int> host_of_rank);

// How the GPUs within a host exchange data.
enum class Fabric : uint8_t { peer_memory, nvswitch, host_memory, shared_gpu };

// Typical figures for GPUs, with NCCL's sends and receives between hosts.
Topology gpu_topology(Fabric fabric, std::vector<int> host_of_rank);

}  // namespace meshccl
