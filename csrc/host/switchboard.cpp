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
  const auto& [token, address] = contacts_[peer];
  const Clock::time_point deadline = Clock::now() + timeout;
  Dialling dialling(address);
  int state = EINPROGRESS;
  while ((state = dialling.await(Clock::now() + kWaitSlice)) == EINPROGRESS) {
    check();
    if (Clock::now() > deadline) break;
  }

  const bool is_shared = address.family() == AF_UNIX;
  const Descriptor memory = is_shared ? make_channel_memory(shape) : Descriptor();
  const Greeting greeting{.token = token,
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
  if (is_shared) return make_shm_channel(std::move(dialling.socket()), memory, shape, true);
  return make_tcp_channel(std::move(dialling.socket()), shape);
}

std::unique_ptr<Channel> Switchboard::pick_up(int peer, Line line, const ChannelShape& shape) {
  std::unique_lock lock(mutex_);
  auto call = waiting_calls_.extract({line.service, peer, line.track});
  lock.unlock();
  if (call.empty()) return nullptr;
  auto& [greeting, socket, memory] = call.mapped();
  if (contacts_[peer].address.family() != AF_UNIX)
    return make_tcp_channel(std::move(socket), shape);
  if (!memory) {
    errno = EMFILE;  // the kernel drops a descriptor that the receiver has no room for
    throw_system_error("receive shared memory");
  }
  return make_shm_channel(std::move(socket), memory, shape, false);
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

std::function<bool()> Switchboard::departure_check() const {
  std::vector<Contact> peers = contacts_;
  peers.erase(peers.begin() + rank_);
  return [peers] {
    try {
      return std::ranges::all_of(peers, [](const Contact& peer) {
        return Dialling(peer.address).await(Clock::now() + kWaitSlice) == ECONNREFUSED;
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

void Switchboard::check() const {
  throw_if_failed();
  hooks_.check_interrupt();
}

void Switchboard::receive(Visitor visitor) {
  const Greeting greeting = visitor.greeting;
  if (greeting.rank < 0 || greeting.rank >= ranks()) return;
  if (greeting.purpose == Purpose::failure) {
    record(std::string(greeting.text()));
  } else if (greeting.purpose == Purpose::question) {
    if (const auto cause = hooks_.answer(greeting)) fail(*cause);
  } else if (static_cast<int>(greeting.service) < kServiceCount) {
    const std::scoped_lock lock(mutex_);
    waiting_calls_[{greeting.service, greeting.rank, greeting.track}] = std::move(visitor);
    doorbell(greeting.service).ring();
  }
}

}  // namespace meshccl
