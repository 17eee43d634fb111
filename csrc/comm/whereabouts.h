// This rank's seat: what it detects, or what the user's topology file says instead.
#pragma once

#include <memory>

#include "topo/seat.h"

namespace meshccl {

class Whereabouts {
 public:
  // `description` is null without a file.
  explicit Whereabouts(std::shared_ptr<const Cluster> description = nullptr)
      : description_(std::move(description)) {}

  Seat on_cores(std::span<const int> cores) const;
  Seat on_gpu(std::string_view bus_id) const;

  const Network& network() const;

  // Ranks may be given different machines, but must have the same network.
  std::string shared_part() const;

 private:
  Seat named(Seat seat) const;

  std::shared_ptr<const Cluster> description_;
};

}  // namespace meshccl
