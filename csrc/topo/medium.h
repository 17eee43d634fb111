// What it costs to move data by each of our means, where no file and no detection says.
#pragma once

#include "topo/machine.h"

namespace meshccl {

// How the ranks within a host exchange data. Between hosts the first uses TCP, and the rest NCCL.
enum class Fabric : uint8_t { shm_and_tcp, peer_memory, host_memory, shared_gpu, nccl };

struct Link {
  double latency = 0;           // α: seconds that a round waits, however many messages it has
  double per_message = 0;       // seconds that each message adds
  double seconds_per_byte = 0;  // β
};

// One direction of something that messages share.
struct Wire {
  double seconds = 0;  // that it adds to a message's latency
  double seconds_per_byte = 0;
};

struct Medium {
  Link local;                      // a rank's own limits, which all of its messages meet
  Link network;                    // and those of its messages that leave the host
  double reduce_seconds_per_byte;  // γ
  bool uses_pci;
  bool uses_nvlinks;

  // Between a part and its parent. `bytes_per_second` is 0 if it is not known.
  Wire wire_above(PartKind kind, double bytes_per_second) const;
};

Medium medium_of(Fabric fabric);

// Published for NCCL's all-reduce on 8 H100s with NVSwitch.
constexpr Link kNcclOnNvswitch{.latency = 15e-6, .seconds_per_byte = 1 / 480e9};

constexpr double kTrunkSeconds = 0.5e-6;  // an estimate for a switch and its cable

}  // namespace meshccl
