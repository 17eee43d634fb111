#include "comm/rendezvous.h"

#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "base/numbers.h"
#include "base/random.h"
#include "host/socket.h"
#include "topo/detect.h"
#include "topo/machine_id.h"

namespace meshccl {
namespace {

// Raised whenever ranks of two builds could no longer work together.
constexpr int kWireVersion = 5;

struct Card {
  Token token{};
  uint64_t settings_digest = 0;
  std::array<char, 256> settings{};
  SocketAddress unix_socket;
  SocketAddress route;  // this rank's address on the way to the store, if it has one
  uint64_t machine = 0;
  uint64_t network_namespace = 0;
  cpu_set_t cores{};
  double quota = 0;
  int local_ranks = 0;
  int rule_count = 0;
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

// A rank whose socket must be within reach, and twice is not, has gone. By the second time, one
// that left for a reason has said why.
std::function<void()> watch_over_neighbours(const std::vector<Card>& cards, int rank) {
  std::map<int, SocketAddress> sockets;
  const Card& own = cards[rank];
  for (int peer = 0; peer < count_of(cards); ++peer) {
    const Card& card = cards[peer];
    // Clones of one virtual machine differ in their addresses alone.
    const bool is_neighbour = peer != rank && card.machine == own.machine &&
                              card.network_namespace == own.network_namespace &&
                              card.route.text() == own.route.text();
    if (is_neighbour) sockets[peer] = card.unix_socket;
  }
  return [sockets, gone = std::optional<int>()]() mutable {
    if (gone) throw GroupError(describe_lost(*gone));
    for (const auto& [peer, socket] : sockets) {
      if (!gone && Dialling(socket).await(Clock::now()) == ECONNREFUSED) gone = peer;
    }
  };
}

// The ranks' seats, with whether they must share cores. The job's other ranks count too.
std::vector<Seat> seats_of(const std::vector<Card>& cards) {
  std::map<uint64_t, std::vector<int>> machines;
  for (int rank = 0; rank < count_of(cards); ++rank) machines[cards[rank].machine].push_back(rank);

  std::vector<Seat> seats(cards.size());
  for (const auto& [machine, ranks] : machines) {
    cpu_set_t allowed{};
    int in_job = count_of(ranks);
    for (const int rank : ranks) {
      CPU_OR(&allowed, &allowed, &cards[rank].cores);
      in_job = std::max(in_job, cards[rank].local_ranks);
    }
    const double quota = cards[ranks[0]].quota;
    const double cores =
        quota > 0 ? std::min<double>(quota, CPU_COUNT(&allowed)) : CPU_COUNT(&allowed);
    for (const int rank : ranks) {
      seats[rank] = cards[rank].seat;
      seats[rank].is_crowded = in_job > cores;
    }
  }
  return seats;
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

void check_ports_lead_out(const std::vector<SocketAddress>& ports) {
  for (int rank = 0; rank < count_of(ports); ++rank) {
    require(leads_out(ports[rank]), "the group spans hosts, but rank ", rank, " listens at ",
            ports[rank].text(),
            ", which is loopback; name its real interface in MESHCCL_SOCKET_IFNAME");
  }
}

}  // namespace

Topology Seating::cpu_topology(std::span<const int> ranks) const {
  std::map<int, int> host_names;
  std::vector<Seat> chosen;
  for (const int rank : ranks) {
    const int name = host_names.try_emplace(seats[rank].host, count_of(chosen)).first->second;
    chosen.push_back(seats[rank]);
    chosen.back().host = name;
  }
  return {std::move(chosen), Fabric::shm_and_tcp, whereabouts.network()};
}

Directory rendezvous(Meeting& meeting, int rank, const Settings& settings,
                     const Whereabouts& whereabouts, const std::string& store_host) {
  Directory directory;
  const Cores cores = usable_cores();
  TuningRules rules = settings.tuning;
  std::erase_if(rules, [&](const TuningRule& rule) { return rule.ranks != meeting.ranks(); });
  Card own{.token = {random_word(), random_word()},
           .unix_socket = abstract_unix_address(concat("meshccl-", random_word())),
           .route = address_towards(store_host).value_or(SocketAddress{}),
           .machine = machine_id(),
           .network_namespace = network_namespace_id(),
           .quota = cores.quota,
           .local_ranks = settings.local_ranks,
           .rule_count = count_of(rules),
           .seat = whereabouts.on_cores(cores.allowed)};
  static const uint64_t model = processor_model();
  own.seat.hardware = model;
  const std::string shared = concat("wire version ", kWireVersion, ", ", whereabouts.shared_part(),
                                    ", ", settings.shared_part());
  own.settings_digest = mix(0, shared);
  shared.copy(own.settings.data(), own.settings.size() - 1);
  for (const int core : cores.allowed) CPU_SET(core % CPU_SETSIZE, &own.cores);
  directory.listeners.push_back(listen_at(own.unix_socket));

  const std::vector<Card> cards = meeting.exchange(own);
  check_settings_agree(cards);
  meeting.watch(watch_over_neighbours(cards, rank));

  Seating& seating = directory.seating;
  seating.whereabouts = whereabouts;
  seating.seats = seats_of(cards);
  seating.is_crowded = seating.seats[rank].is_crowded;
  if (cards[0].rule_count > 0) directory.tuning = meeting.hand_out(rules, cards[0].rule_count);
  seating.host_of_rank = meeting.exchange(lowest_rank_on_host(cards, rank));
  require(seating.is_one_host() || settings.transport != Transport::shm,
          "MESHCCL_TRANSPORT is shm, but rank ", std::ranges::max(seating.host_of_rank),
          " is on another host than rank 0; use auto");

  // Ranks on one island share memory. An island is a host, or a single rank if TCP is forced.
  const std::vector<int> island_of =
      settings.transport == Transport::tcp ? sequence(0, count_of(cards)) : seating.host_of_rank;

  // A group that needs no TCP opens no port.
  std::vector<SocketAddress> ports;
  if (std::ranges::max(island_of) > 0) {
    directory.listeners.push_back(
        listen_at(tcp_address(cards, rank, settings, seating.is_one_host())));
    ports = meeting.exchange(address_of_socket(directory.listeners.back().get()));
    if (!seating.is_one_host()) check_ports_lead_out(ports);
  }
  for (int peer = 0; peer < count_of(cards); ++peer) {
    const bool is_near = island_of[peer] == island_of[rank];
    const Card& card = cards[peer];
    seating.seats[peer].host = island_of[peer];
    directory.contacts.push_back({card.token, is_near ? Transport::shm : Transport::tcp,
                                  is_near ? card.unix_socket : ports[peer], card.unix_socket});
  }
  return directory;
}

}  // namespace meshccl
