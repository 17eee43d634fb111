// The α-β-γ model. Costs are read off the schedules; no algorithm states its own.
#pragma once

#include "schedule/catalogue.h"

namespace meshccl {

struct Cost {
  double fixed_seconds = 0;
  double seconds_per_byte = 0;  // of the whole vector

  double seconds(size_t bytes) const {
    return fixed_seconds + seconds_per_byte * static_cast<double>(bytes);
  }
};

// Each round costs what its busiest port takes to send or to receive, plus its longest reduction.
Cost price(const Spec& spec, const Problem& problem, const Topology& topology);

// The candidates for one collective, priced once. Every rank builds the same.
class PriceList {
 public:
  PriceList(Collective collective, const Topology& topology);

  const std::vector<Spec>& specs() const { return specs_; }
  size_t cheapest(size_t bytes, bool allows_nccl = true) const;  // an index into specs()

 private:
  std::vector<Spec> specs_;
  std::vector<Cost> costs_;
  bool by_size_;
};

}  // namespace meshccl
