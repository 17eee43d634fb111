// Network cards, from the RDMA devices and the interfaces in sysfs.
#pragma once

#include "topo/pci_tree.h"

namespace meshccl {

// Those with a port that is not down. A card's name lists its devices with commas: mlx5_0,ib0.
std::vector<FoundDevice> find_nics(const sysfs::Path& root);

}  // namespace meshccl
