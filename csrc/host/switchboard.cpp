#include "host/switchboard.h"

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/error.h"
#include "base/numbers.h"
#include "host/socket.h"

namespace meshccl {
namespace {

constexpr Milliseconds kTellingTimeout{500};
constexpr size_t kMostToldAtOnce = 128;

Piece bytes_of(const Greeting& greeting) {
  return std::as_bytes(std::span(&greeting, 1));
}

Descriptor memory_of(Visitor& visitor) {
  if (visitor.memory) return std::move(visitor.memory);
  errno = EMFILE;  // the kernel drops a descriptor that the receiver has no room for
  throw_system_error("receive shared memory");
}

}  // namespace

std::string describe_lost(int peer) {
  return concat("rank ", peer, " has exited or left the group; see its output for the reason");
}

Switchboard::Switchboard(int rank, std::vector<Contact> contacts, std::vector<Descriptor> listeners,
                         Hooks hooks)
    : rank_(rank),
      contacts_(std::move(contacts)),
      hooks_(std::move(hooks)),
      reception_(std::move(listeners), contacts_[rank].token,
                 {[this](Visitor visitor) { receive(std::move(visitor)); },
                  [this](const std::string& what) { fail(concat("rank ", rank_, ": ", what)); }}) {}

std::unique_ptr<Channel> Switchboard::dial(int peer, Line line, const ChannelShape& shape,
                                           Milliseconds timeout) {
  const SocketAddress& address = contacts_[peer].address;
  if (address.family() != AF_UNIX)
    return make_tcp_channel(connect(peer, address, line, {}, timeout), shape);
  const Descriptor memory = make_channel_memory(shape);
  return make_shm_channel(connect(peer, address, line, memory, timeout), memory, shape, true);
}

void Switchboard::hand_over(int peer, Line line, const Descriptor& memory, Milliseconds timeout) {
  connect(peer, contacts_[peer].unix_socket, line, memory, timeout);
}

Descriptor Switchboard::connect(int peer, const SocketAddress& address, Line line,
                                const Descriptor& memory, Milliseconds timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  Dialling dialling(address);
  int state = EINPROGRESS;
  while ((state = dialling.await(Clock::now() + kWaitSlice)) == EINPROGRESS) {
    check();
    if (Clock::now() > deadline) break;
  }

  const Greeting greeting{.token = contacts_[peer].token,
                          .rank = rank_,
                          .service = line.service,
                          .track = static_cast<uint16_t>(line.track)};
  if (state == 0 && !send_with_descriptor(dialling.socket(), bytes_of(greeting), memory)) {
    state = errno;
  }
  if (state == ECONNREFUSED || state == ECONNRESET || state == EPIPE) {
    std::this_thread::sleep_for(kGrace);
    throw GroupError(describe_lost(peer));
  }
  if (state != 0) {
    errno = state == EINPROGRESS ? ETIMEDOUT : state;
    throw_system_error(concat("reach rank ", peer, " at ", address.text(),
                              " (MESHCCL_SOCKET_IFNAME chooses the network)"));
  }
  return std::move(dialling.socket());
}

std::unique_ptr<Channel> Switchboard::pick_up(int peer, Line line, const ChannelShape& shape) {
  std::optional<Visitor> visitor = take_visitor(peer, line);
  if (!visitor) return nullptr;
  if (contacts_[peer].address.family() != AF_UNIX)
    return make_tcp_channel(std::move(visitor->socket), shape);
  return make_shm_channel(std::move(visitor->socket), memory_of(*visitor), shape, false);
}

Descriptor Switchboard::take_over(int peer, Line line) {
  std::optional<Visitor> visitor = take_visitor(peer, line);
  return visitor ? memory_of(*visitor) : Descriptor();
}

std::optional<Visitor> Switchboard::take_visitor(int peer, Line line) {
  const std::scoped_lock lock(mutex_);
  auto call = waiting_calls_.extract({line.service, peer, line.track});
  if (call.empty()) return std::nullopt;
  return std::move(call.mapped());
}

std::vector<int> Switchboard::callers(Service service) {
  const std::scoped_lock lock(mutex_);
  std::vector<int> peers;
  for (const auto& [key, visitor] : waiting_calls_) {
    if (visitor.greeting.service == service) peers.push_back(visitor.greeting.rank);
  }
  return peers;
}

std::vector<int> Switchboard::tell(const std::vector<int>& peers, Greeting greeting) {
  greeting.rank = rank_;
  std::vector<int> gone;
  for (size_t first = 0; first < peers.size(); first += kMostToldAtOnce) {
    const auto batch =
        std::span(peers).subspan(first, std::min(kMostToldAtOnce, peers.size() - first));
    std::vector<Dialling> calls;
    for (const int peer : batch) calls.emplace_back(contacts_[peer].address);
    const Clock::time_point deadline = Clock::now() + kTellingTimeout;
    for (size_t i = 0; i < batch.size(); ++i) {
      const int state = calls[i].await(deadline);
      greeting.token = contacts_[batch[i]].token;
      if (state == 0) send_with_descriptor(calls[i].socket(), bytes_of(greeting));
      if (state == ECONNREFUSED) gone.push_back(batch[i]);
    }
  }
  return gone;
}

std::function<bool()> Switchboard::departure_check(const std::vector<int>& peers) const {
  std::vector<SocketAddress> addresses;
  addresses.reserve(peers.size());
  for (const int peer : peers) addresses.push_back(contacts_[peer].address);
  return [addresses] {
    try {
      return std::ranges::all_of(addresses, [](const SocketAddress& address) {
        return Dialling(address).await(Clock::now() + kWaitSlice) == ECONNREFUSED;
      });
    } catch (const GroupError&) {
      return false;  // out of descriptors, so there is no telling
    }
  };
}

void Switchboard::fail(const std::string& cause) {
  const std::scoped_lock lock(failing_);
  if (!record(cause)) return;
  std::vector<int> others = sequence(0, ranks());
  std::erase(others, rank_);
  Greeting news{.purpose = Purpose::failure};
  news.set_text(cause);
  try {
    tell(others, news);
  } catch (const GroupError&) {  // NOLINT(bugprone-empty-catch)
    // Out of descriptors. The others find out when this rank leaves, or at their deadline.
  }
}

std::exception_ptr Switchboard::failed_by(const std::string& cause) {
  fail(cause);
  return std::make_exception_ptr(GroupError(cause_));
}

bool Switchboard::record(const std::string& cause) {
  {
    const std::scoped_lock lock(mutex_);
    if (has_failed()) return false;
    cause_ = cause;
    has_failed_.store(true, std::memory_order_release);
  }
  for (const Doorbell& doorbell : doorbells_) doorbell.ring();
  hooks_.on_failure();
  return true;
}

void Switchboard::throw_if_failed() const {
  if (has_failed()) throw GroupError(cause_);
}

void Switchboard::await_news() const {
  const Clock::time_point deadline = Clock::now() + 2 * kGrace;
  while (!has_failed() && Clock::now() < deadline) std::this_thread::sleep_for(Milliseconds(1));
}

void Switchboard::call_roll(uint64_t call_number) {
  tell(sequence(0, ranks()), {.purpose = Purpose::roll_call, .call_number = call_number});
  await_news();
}

void Switchboard::check() const {
  throw_if_failed();
  hooks_.check_interrupt();
}

void Switchboard::receive(Visitor visitor) {
  const Greeting greeting = visitor.greeting;
  if (greeting.rank < 0 || greeting.rank >= ranks()) return;
  if (greeting.purpose == Purpose::failure) {
    record(std::string(greeting.text()));
  } else if (greeting.purpose != Purpose::channel) {
    if (const auto cause = hooks_.answer(greeting)) fail(*cause);
  } else if (static_cast<int>(greeting.service) < kServiceCount) {
    const std::scoped_lock lock(mutex_);
    waiting_calls_[{greeting.service, greeting.rank, greeting.track}] = std::move(visitor);
    doorbell(greeting.service).ring();
  }
}

}  // namespace meshccl
