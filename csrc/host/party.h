#pragma once

#include "base/numbers.h"
#include "host/greeting.h"

namespace meshccl {

// Some of a group's ranks that run plans together. Plans know them by their indices in `ranks`.
struct Party {
  Service service;
  std::vector<int> ranks;
  int own_index;

  static Party of_all(Service service, int rank, int ranks) {
    return {service, sequence(0, ranks), rank};
  }
};

}  // namespace meshccl
