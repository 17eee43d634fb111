// The first thing said on every connection between ranks.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "topo/topology.h"

namespace meshccl {

// A rank's secret, which only the store hands out. Nothing is read from a caller who lacks it.
using Token = std::array<uint64_t, 2>;

// Who uses a channel. Each has channels of its own, so that none holds up another.
enum class Service : uint8_t {
  collectives,
  point_to_point,
  gpu_collectives,
  gpu_transfers,
  gpu_audit
};
constexpr int kServiceCount = 5;

enum class Purpose : uint8_t {
  channel,    // the connection stays open
  question,   // "I am waiting for you in this call: did you make the same?"
  roll_call,  // "this CUDA call has timed out: do you know who has not made it?"
  failure,    // "the group has failed, and this is why"
};

struct Greeting {
  Token token{};
  int32_t rank = 0;
  Purpose purpose = Purpose::channel;
  Service service = Service::collectives;
  uint16_t track = 0;
  Device call_device = Device::cpu;
  uint64_t call_number = 0;
  uint64_t call_digest = 0;
  std::array<char, 976> letters{};

  void set_text(std::string_view text) { text.copy(letters.data(), letters.size() - 1); }

  std::string_view text() const {
    const std::string_view all(letters.data(), letters.size());
    return all.substr(0, all.find('\0'));
  }
};

static_assert(sizeof(Greeting) == 1024);

}  // namespace meshccl
