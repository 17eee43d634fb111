// Start-up: ranks learn who shares a host, and how to reach each other.
#pragma once

#include "comm/meeting.h"
#include "comm/settings.h"
#include "host/switchboard.h"

namespace meshccl {

struct Directory {
  std::vector<Contact> contacts;
  std::vector<Descriptor> listeners;
  std::vector<int> host_of_rank;  // as CPU messages see it: under forced TCP, a host a rank
  bool is_one_host = true;        // in truth
  bool is_crowded = false;        // ranks outnumber this machine's cores
};

// Collective.
Directory rendezvous(Meeting& meeting, int rank, const Settings& settings,
                     const std::string& store_host);

}  // namespace meshccl
