// Start-up: ranks learn who shares a host, and how to reach each other.
#pragma once

#include "comm/meeting.h"
#include "comm/settings.h"
#include "host/switchboard.h"

namespace meshccl {

// A host is named by its lowest rank.
struct Placing {
  std::vector<int> host_of_rank;
  std::vector<int> host_for_messages;  // under forced TCP, a host a rank
  bool is_crowded = false;             // ranks outnumber this machine's cores

  bool is_one_host() const { return std::ranges::max(host_of_rank) == 0; }
};

struct Directory {
  std::vector<Contact> contacts;
  std::vector<Descriptor> listeners;
  Placing placing;
};

// Collective.
Directory rendezvous(Meeting& meeting, int rank, const Settings& settings,
                     const std::string& store_host);

}  // namespace meshccl
