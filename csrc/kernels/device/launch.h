// What the host hands a kernel, and the layout of the memory that ranks share.
// Device code includes no system header, so that NVRTC can compile it.
#pragma once

#include "kernels/reduction.h"

namespace meshccl::device {

constexpr int kMaxRanks = 16;
constexpr int kMaxTracks = 32;  // a track is a thread block, with channels of its own to each peer
constexpr int kMaxThreads = 512;
constexpr int kSlots = 2;  // messages that a channel holds

// What one thread moves at a time: a 128-bit access.
struct alignas(16) Pack {
  u32 words[4];
};
constexpr u32 kPackBytes = sizeof(Pack);

// `small` sends each 32-bit word with its epoch in one 64-bit store, and so needs no fence.
// `bulk` sends plain data, and then releases the message's header.
enum class Protocol : u8 { small, bulk };
constexpr int kProtocolCount = 2;
constexpr u32 kSmallMessageBytes = 8192;

// Written by one peer, polled by the arena's owner.
struct alignas(128) Flags {
  u64 headers[kSlots];  // a message's signature and epoch
  u64 consumed;         // how many of the owner's messages the peer is done with
};

// The owner's alone. They live here, not in the arguments, so that a graph's replay advances them.
struct Counters {
  u64 sent;
  u64 received;
};

// The start of each rank's arena. Peers only write to an arena; its owner only reads what they
// write. The slots and the scratch follow, as Geometry says.
struct ArenaHead {
  Flags flags[kProtocolCount][kMaxTracks][kMaxRanks];
  Counters counters[kProtocolCount][kMaxTracks][kMaxRanks];
  u64 faults[kMaxRanks];  // the fault that made each rank give up, or 0
};

// The same on every rank.
struct Geometry {
  u32 ranks;
  u32 tracks;
  u32 bulk_message_bytes;
  u32 scratch_bytes;  // for each track

  constexpr u64 slot_bytes(Protocol protocol) const {
    return protocol == Protocol::small ? 2 * kSmallMessageBytes : bulk_message_bytes;
  }

  constexpr u64 slot_offset(Protocol protocol, u32 track, u32 sender, u32 slot) const {
    const u64 before = protocol == Protocol::small ? 0 : slots() * slot_bytes(Protocol::small);
    const u64 index = (track * ranks + sender) * kSlots + slot;
    return sizeof(ArenaHead) + before + index * slot_bytes(protocol);
  }

  constexpr u64 scratch_offset(u32 track) const {
    return slot_offset(Protocol::bulk, tracks, 0, 0) + u64{track} * scratch_bytes;
  }

  constexpr u64 arena_bytes() const { return scratch_offset(tracks); }
  constexpr u64 slots() const { return u64{tracks} * ranks * kSlots; }
};

enum class FaultKind : u8 { none, aborted, timeout, mismatch };

// `reporter` gave up on `culprit`. It travels as one word.
struct Fault {
  FaultKind kind;
  u8 reporter;
  u8 culprit;

  constexpr u64 word() const { return u64(kind) | u64{reporter} << 8 | u64{culprit} << 16; }

  static constexpr Fault from_word(u64 word) {
    return {FaultKind(u8(word)), u8(word >> 8), u8(word >> 16)};
  }
};

// In host memory that the device maps, so that either side can use it while a kernel spins.
struct Status {
  u64 abort;  // set by the host
  u64 fault;  // set by a kernel
};

// A plan (schedule/plan.h), packed to travel in the kernel's arguments.
struct Program {
  static constexpr u8 kInput = 0;
  static constexpr u8 kOutput = 1;
  static constexpr u8 kFirstScratchSlot = 2;

  enum class Scale : u8 { none, multiply, divide };

  struct Move {
    u8 block;
    u8 from;
    u8 to;
    Scale scale;
  };

  struct Step {
    u8 first_rank;
    u8 rank_count;
    u8 first_move;
    u8 move_count;
  };

  // Its sends come first, and then its combines.
  struct Round {
    u8 first_step;
    u8 send_count;
    u8 step_count;
  };

  static constexpr int kMaxLanes = 8;
  static constexpr int kMaxEntries = 200;

  u8 lane_count;
  u8 first_round[kMaxLanes + 1];
  Round rounds[kMaxEntries];
  Step steps[kMaxEntries];
  Move moves[kMaxEntries];
  u8 ranks[kMaxEntries];
};

struct Block {
  const u8* input;
  u8* output;
  u64 bytes;
};

// When a kernel gives up, floating-point outputs become NaN, so that nothing trains on them.
enum class Poison : u8 { nothing, received_blocks, all_blocks };

struct Launch {
  u8* arenas[kMaxRanks];
  Status* status;
  Geometry geometry;
  u32 rank;
  u32 signature;
  u64 timeout_ns;
  u64 passes;
  u32 slice_bytes;
  u32 block_count;
  Reduction reduction;
  Poison poison;
  Block blocks[2 * kMaxRanks];
  Program program;
};

static_assert(sizeof(Launch) <= 4096, "the limit on a kernel's arguments");

}  // namespace meshccl::device
