// The ranks whose schedules are priced. In a large group a few stand for those that are like them.
#pragma once

#include "topo/topology.h"

namespace meshccl {

class Sample {
 public:
  // The same on every rank. It starts with the root.
  Sample(const Topology& topology, int root);

  const std::vector<int>& ranks() const { return ranks_; }

  // For how many ranks this one stands: of the whole group, or of those that share a wire.
  double weight(int rank) const { return weights_[topology_.tree().leaf_of_rank[rank]]; }
  double weight(int rank, int wire) const {
    return weight(rank) / weights_[topology_.node_served_by(wire)];
  }

 private:
  using Chosen = std::vector<std::pair<int, int>>;  // children, and how many each stands for

  Chosen choose_children(int node, int towards_root) const;
  Chosen choose_on_mesh(int roots_host) const;

  const Topology& topology_;
  std::vector<int> ranks_;
  std::vector<double> weights_;  // by node: how many in the whole group it stands for
};

}  // namespace meshccl
