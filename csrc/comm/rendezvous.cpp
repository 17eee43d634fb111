#include "comm/rendezvous.h"

#include <sched.h>

#include <algorithm>
#include <map>

#include "base/numbers.h"
#include "base/random.h"
#include "host/socket.h"
#include "topo/detect.h"
#include "topo/machine_id.h"

namespace meshccl {
namespace {

// Raised whenever ranks of two builds could no longer work together.
constexpr int kWireVersion = 2;

struct Card {
  Token token{};
  uint64_t settings_digest = 0;
  std::array<char, 256> settings{};
  SocketAddress unix_socket;
  SocketAddress route;  // this rank's address on the way to the store, if it has one
  uint64_t machine = 0;
  cpu_set_t cores{};
  Seat seat{};
};

void check_settings_agree(const std::vector<Card>& cards) {
  for (int rank = 1; rank < count_of(cards); ++rank) {
    require(cards[rank].settings_digest == cards[0].settings_digest, "rank 0 has ",
            cards[0].settings.data(), " but rank ", rank, " has ", cards[rank].settings.data(),
            "; give every rank the same");
  }
}

// Two ranks share a host if one can reach the other's Unix socket, whatever their host names.
int lowest_rank_on_host(const std::vector<Card>& cards, int rank) {
  for (int other = 0; other < rank; ++other) {
    const int state = Dialling(cards[other].unix_socket).await(Clock::now());
    if (state == 0 || state == EINPROGRESS) return other;
  }
  return rank;
}

bool is_crowded(const std::vector<Card>& cards, int rank, const Settings& settings, double quota) {
  cpu_set_t cores{};
  int neighbours = 0;
  for (const Card& card : cards) {
    if (card.machine != cards[rank].machine) continue;
    CPU_OR(&cores, &cores, &card.cores);
    ++neighbours;
  }
  const int ranks = std::max(neighbours, settings.local_ranks);
  return ranks > CPU_COUNT(&cores) || (quota > 0 && ranks > quota);
}

bool leads_out(const SocketAddress& address) {
  return address.length > 0 && !address.is_loopback();
}

SocketAddress tcp_address(const std::vector<Card>& cards, int rank, const Settings& settings,
                          bool is_one_host) {
  if (!settings.interfaces.empty()) {
    if (const auto named = interface_address(settings.interfaces)) return *named;
    throw UsageError(
        concat(settings.interfaces_variable, " is '", settings.interfaces,
               "', which matches no interface that is up and has an address; see `ip address`"));
  }
  const SocketAddress& route = cards[rank].route;
  if (is_one_host) return route.length > 0 && route.is_loopback() ? route : loopback_address();
  if (leads_out(route)) return route;

  // The store's own host often finds the store's name on loopback, which others cannot reach.
  for (const Card& card : cards) {
    if (!leads_out(card.route)) continue;
    if (const auto own = address_towards(card.route)) return *own;
  }
  if (const auto any = interface_address("^lo,docker")) return *any;
  throw UsageError(concat("the group spans hosts, but rank ", rank,
                          " has no network interface; name one in MESHCCL_SOCKET_IFNAME"));
}

}  // namespace

Topology Placing::cpu_topology(std::span<const int> ranks) const {
  std::map<int, int> host_names;
  std::vector<Seat> chosen;
  for (const int rank : ranks) {
    const int name = host_names.try_emplace(seats[rank].host, count_of(chosen)).first->second;
    chosen.push_back(seats[rank]);
    chosen.back().host = name;
  }
  return {std::move(chosen), Fabric::cpu_memory, whereabouts.network()};
}

Directory rendezvous(Meeting& meeting, int rank, const Settings& settings,
                     const Whereabouts& whereabouts, const std::string& store_host) {
  Directory directory;
  const Cores cores = usable_cores();
  Card own{.token = {random_word(), random_word()},
           .unix_socket = abstract_unix_address(concat("meshccl-", random_word())),
           .route = address_towards(store_host).value_or(SocketAddress{}),
           .machine = machine_id(),
           .seat = whereabouts.on_cores(cores.allowed)};
  const std::string shared = concat("wire version ", kWireVersion, ", ", whereabouts.shared_part(),
                                    ", ", settings.shared_part());
  own.settings_digest = mix(0, shared);
  shared.copy(own.settings.data(), own.settings.size() - 1);
  for (const int core : cores.allowed) CPU_SET(core % CPU_SETSIZE, &own.cores);
  directory.listeners.push_back(listen_at(own.unix_socket));

  const std::vector<Card> cards = meeting.exchange(own);
  check_settings_agree(cards);

  Placing& placing = directory.placing;
  placing.whereabouts = whereabouts;
  placing.is_crowded = is_crowded(cards, rank, settings, cores.quota);
  placing.host_of_rank = meeting.exchange(lowest_rank_on_host(cards, rank));
  require(placing.is_one_host() || settings.transport != Transport::shm,
          "MESHCCL_TRANSPORT is shm, but rank ", std::ranges::max(placing.host_of_rank),
          " is on another host than rank 0; use auto");
  const std::vector<int> hosts =
      settings.transport == Transport::tcp ? sequence(0, count_of(cards)) : placing.host_of_rank;

  // A group that needs no TCP opens no port.
  std::vector<SocketAddress> ports;
  if (std::ranges::max(hosts) > 0) {
    directory.listeners.push_back(
        listen_at(tcp_address(cards, rank, settings, placing.is_one_host())));
    ports = meeting.exchange(address_of_socket(directory.listeners.back().get()));
  }
  for (int peer = 0; peer < count_of(cards); ++peer) {
    const bool is_near = hosts[peer] == hosts[rank];
    const Card& card = cards[peer];
    placing.seats.emplace_back(card.seat).host = hosts[peer];
    directory.contacts.push_back(
        {card.token, is_near ? card.unix_socket : ports[peer], card.unix_socket});
  }
  return directory;
}

}  // namespace meshccl
