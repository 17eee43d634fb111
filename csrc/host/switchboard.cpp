// A switchboard's connections. failure.cpp has the rest of it.
#include "host/switchboard.h"

#include <cerrno>
#include <thread>

#include "base/error.h"
#include "base/numbers.h"
#include "host/socket.h"

namespace meshccl {
namespace {

Greeting greeting_for(Line line) {
  return {.service = line.service, .track = static_cast<uint16_t>(line.track)};
}

bool is_unreachable(int error) {
  return error == ENETUNREACH || error == EHOSTUNREACH || error == ETIMEDOUT;
}

}  // namespace

Switchboard::Switchboard(int rank, std::vector<Contact> contacts, std::vector<Descriptor> listeners,
                         History& history, Hooks hooks, std::string footnote)
    : rank_(rank),
      contacts_(std::move(contacts)),
      history_(history),
      hooks_(std::move(hooks)),
      footnote_(std::move(footnote)),
      reception_(
          std::move(listeners), contacts_[rank].token,
          {.on_visitor = [this](Visitor visitor) { receive(std::move(visitor)); },
           .on_death = [this](int peer) { spread_death(peer); },
           .on_error =
               [this](const std::string& what) { fail(concat("rank ", rank_, ": ", what)); }}) {}

Switchboard::~Switchboard() {
  const std::scoped_lock lock(failing_);
  end_lifeline({.purpose = Purpose::farewell});
}

void Switchboard::tie_lifeline(Milliseconds timeout) {
  const int next = (rank_ + 1) % ranks();
  if (next == rank_) return;
  Descriptor tied =
      connect(next, contacts_[next].address, {.purpose = Purpose::lifeline}, {}, timeout);
  const std::scoped_lock lock(failing_);
  lifeline_ = std::move(tied);
}

void Switchboard::end_lifeline(const Greeting& last_word) {
  if (lifeline_) send_with_descriptor(std::exchange(lifeline_, {}), last_word.bytes());
}

std::vector<int> Switchboard::peers() const {
  std::vector<int> others = sequence(0, ranks());
  std::erase(others, rank_);
  return others;
}

std::unique_ptr<Channel> Switchboard::dial(int peer, Line line, const ChannelShape& shape,
                                           Milliseconds timeout) {
  const Contact& contact = contacts_[peer];
  return dial_channel(contact.transport, shape, [&](const Descriptor& attached) {
    return connect(peer, contact.address, greeting_for(line), attached, timeout);
  });
}

void Switchboard::hand_over(int peer, Line line, const Descriptor& memory, Milliseconds timeout) {
  connect(peer, contacts_[peer].unix_socket, greeting_for(line), memory, timeout);
}

Descriptor Switchboard::connect(int peer, const SocketAddress& address, Greeting greeting,
                                const Descriptor& memory, Milliseconds timeout) {
  const Clock::time_point start = Clock::now();
  Dialling dialling(address);
  int state = EINPROGRESS;
  while (true) {
    state = dialling.await(Clock::now() + kWaitSlice);
    // After start-up the address is known to be right, and the network may come back.
    const bool is_cut = is_unreachable(state) && greeting.purpose != Purpose::lifeline;
    const Clock::duration waited = Clock::now() - start;
    if ((state != EINPROGRESS && !is_cut) || waited > timeout) break;
    check();
    throw_if_hopeless(waited, is_leaving());
    if (!is_cut) continue;
    std::this_thread::sleep_for(kWaitSlice);
    dialling = Dialling(address);
  }

  greeting.token = contacts_[peer].token;
  greeting.rank = rank_;
  if (state == 0 && !send_with_descriptor(dialling.socket(), greeting.bytes(), memory)) {
    state = errno;
  }
  if (state == ECONNREFUSED || state == ECONNRESET || state == EPIPE) {
    std::this_thread::sleep_for(kGrace);
    if (address.family() == AF_UNIX || greeting.purpose != Purpose::lifeline) {
      throw GroupError(describe_lost(peer));
    }
    throw GroupError(concat(describe_lost(peer), ". If it still runs, a firewall blocks ",
                            address.text(),
                            ", or MESHCCL_SOCKET_IFNAME must name another network"));
  }
  if (state == 0) return std::move(dialling.socket());
  const std::string action = concat("reach rank ", peer, " at ", address.text(),
                                    " (MESHCCL_SOCKET_IFNAME chooses the network)");
  errno = state == EINPROGRESS ? ETIMEDOUT : state;
  if (!is_unreachable(errno)) throw_system_error(action);
  throw Unreachable(peer, describe_system_error(action));
}

std::unique_ptr<Channel> Switchboard::pick_up(int peer, Line line, const ChannelShape& shape) {
  std::optional<Visitor> visitor = take_visitor(peer, line);
  if (!visitor) return nullptr;
  return accept_channel(contacts_[peer].transport, shape, std::move(visitor->socket),
                        std::move(visitor->memory));
}

Descriptor Switchboard::take_over(int peer, Line line) {
  std::optional<Visitor> visitor = take_visitor(peer, line);
  return visitor ? attached_memory(std::move(visitor->memory)) : Descriptor();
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

void Switchboard::receive(Visitor visitor) {
  const Greeting greeting = visitor.greeting;
  if (greeting.rank < 0 || greeting.rank >= ranks()) return;
  std::optional<std::string> cause;
  switch (greeting.purpose) {
    case Purpose::channel:
      if (static_cast<int>(greeting.service) < kServiceCount) {
        const std::scoped_lock lock(mutex_);
        waiting_calls_[{greeting.service, greeting.rank, greeting.track}] = std::move(visitor);
        doorbell(greeting.service).ring();
      }
      break;
    case Purpose::question:
      cause = history_.compare(greeting);
      break;
    case Purpose::roll_call:
      cause = hooks_.answer_roll_call(greeting.call_number);
      break;
    case Purpose::inquiry:
      reply_to_inquiry(visitor);
      break;
    case Purpose::failure:
      record(std::string(greeting.text()));
      break;
    case Purpose::death:
      record_death(greeting.rank);
      break;
    case Purpose::plea:
      cause = greeting.text();
      break;
    case Purpose::lifeline:
    case Purpose::farewell:
      break;
  }
  if (cause) fail(*cause);
}

}  // namespace meshccl
