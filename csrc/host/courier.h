// Takes a greeting to many ranks at once, each on a connection made for the occasion.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/clock.h"
#include "host/address.h"
#include "host/greeting.h"
#include "host/transports.h"

namespace meshccl {

struct Contact {
  Token token;
  Transport transport;        // of its channels
  SocketAddress address;      // where it is greeted
  SocketAddress unix_socket;  // which only its host can reach
};

struct Delivery {
  int peer;
  bool is_gone = false;             // nothing listens at its address any more
  std::optional<Greeting> reply{};  // to an inquiry
};

// Gives up on a peer after `patience`. `contacts` has the whole group, by rank.
std::vector<Delivery> deliver(const Greeting& greeting, std::span<const int> peers,
                              std::span<const Contact> contacts, Milliseconds patience);

}  // namespace meshccl
