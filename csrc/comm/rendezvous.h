// Start-up: ranks learn who shares a host, and how to reach each other.
#pragma once

#include "comm/meeting.h"
#include "comm/settings.h"
#include "comm/whereabouts.h"
#include "host/switchboard.h"

namespace meshccl {

// A host is named by its lowest rank.
struct Seating {
  std::vector<int> host_of_rank;
  std::vector<Seat> seats;  // for CPU messages; under forced TCP, each rank is a host
  Whereabouts whereabouts;
  bool is_crowded = false;  // ranks outnumber this machine's cores

  bool is_one_host() const { return std::ranges::max(host_of_rank) == 0; }

  // Of some of the ranks, numbered in this order.
  Topology cpu_topology(std::span<const int> ranks) const;
};

struct Directory {
  std::vector<Contact> contacts;
  std::vector<Descriptor> listeners;
  Seating seating;
  TuningRules tuning;  // rank 0's, whatever the other hosts' files say
};

// Collective.
Directory rendezvous(Meeting& meeting, int rank, const Settings& settings,
                     const Whereabouts& whereabouts, const std::string& store_host);

}  // namespace meshccl
