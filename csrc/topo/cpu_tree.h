// Sockets, NUMA nodes and last-level caches, from sysfs.
#pragma once

#include "topo/machine.h"
#include "topo/sysfs.h"

namespace meshccl {

// Each part lists its CPUs. A cache that spans NUMA nodes is one part under each, and where a node
// spans sockets, those are left out.
Machine read_cpu_tree(const sysfs::Path& root);

}  // namespace meshccl
