// The memory that a group's kernels share: an arena on each rank's GPU, mapped by all.
// Users' tensors are never exported. With expandable segments they cannot be, and the caching
// allocator reuses their addresses.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "cuda/gpu.h"

namespace meshccl::cuda {

// How the ranks of a group tell each other things during set-up.
struct Members {
  int rank;
  int ranks;
  std::function<void(const void* own, void* all, size_t bytes_each)> all_gather;
  // Whether every peer has destroyed the group or died. It is kept after the group has gone.
  std::function<bool()> have_peers_left;
};

class Arenas {
 public:
  // Collective.
  Arenas(const Gpu& gpu, const Members& members);
  Arenas(const Arenas&) = delete;
  Arenas& operator=(const Arenas&) = delete;

  // No kernel of this rank may still be running. The rank's own arena is only retired.
  ~Arenas() { release(); }

  // Fills in the arenas, the status, the geometry and the rank.
  void describe(device::Launch& launch) const;

  // These touch host memory alone, so they are safe from any thread and during graph capture.
  std::optional<device::Fault> fault() const;
  void abort();

 private:
  void connect(const Members& members);
  void release();

  const Gpu& gpu_;
  int rank_;
  std::function<bool()> have_peers_left_;
  device::Geometry geometry_{};
  std::vector<Address> arenas_;
  device::Status* status_ = nullptr;
  Address status_on_device_ = 0;
};

// A slower peer may still write to an arena whose owner is done, and the driver forbids freeing
// memory that another process maps. So a retired arena is freed once its peers have left.
void free_abandoned_arenas();

}  // namespace meshccl::cuda
