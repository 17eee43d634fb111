// Hosts that are alike, and the network between them, as a file describes them.
#pragma once

#include "topo/machine.h"

namespace meshccl {

// A tree of switches or a mesh; with neither, one switch. Figures that are not given are 0.
struct Network {
  std::vector<int> parent_of_switch{};  // an earlier switch; -1 for the first, which is the top
  std::vector<int> switch_of_host{};
  std::vector<int> mesh_sides{};  // the first varies fastest with the host's number

  double link_bytes_per_second = 0;   // of each NIC, each way
  double trunk_bytes_per_second = 0;  // between two switches, or two neighbours in a mesh
  double hop_seconds = 0;             // that each trunk adds
};

struct Cluster {
  Machine machine{};
  int hosts = 1;
  int ranks_per_host = 0;                 // 0 if it is not given
  std::vector<std::string> host_names{};  // empty, or one for each host
  Network network{};
};

}  // namespace meshccl
