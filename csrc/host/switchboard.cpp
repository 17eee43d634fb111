#include "host/switchboard.h"

#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/error.h"
#include "base/numbers.h"
#include "host/socket.h"

namespace meshccl {
namespace {

// A peer that is cut off holds a caller up this long, so they are short enough for Ctrl-C.
constexpr Milliseconds kQuestionPatience{250};
constexpr Milliseconds kNewsPatience{500};

// Whoever takes longer to reply counts as stopped.
constexpr Milliseconds kInquiryPatience{1000};

Greeting greeting_for(Line line) {
  return {.service = line.service, .track = static_cast<uint16_t>(line.track)};
}

bool is_unreachable(int error) {
  return error == ENETUNREACH || error == EHOSTUNREACH || error == ETIMEDOUT;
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

std::string describe_leaving(int rank) {
  return concat(
      "rank ", rank,
      " left the group with a call pending; wait for calls before destroying their group");
}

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
  const SocketAddress& address = contacts_[peer].address;
  if (address.family() != AF_UNIX)
    return make_tcp_channel(connect(peer, address, greeting_for(line), {}, timeout), shape);
  const Descriptor memory = make_channel_memory(shape);
  return make_shm_channel(connect(peer, address, greeting_for(line), memory, timeout), memory,
                          shape, true);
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

void Switchboard::throw_if_hopeless(Clock::duration waited, bool holds_up_leaving) const {
  const std::optional<int> dead = dead_rank();
  if (dead && waited > kPatienceAfterDeath) throw GroupError(describe_lost(*dead));
  if (holds_up_leaving && waited > kLeavingPatience) throw GroupError(describe_leaving(rank_));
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
  const bool is_question = greeting.purpose == Purpose::question;
  std::vector<int> gone;
  for (const Delivery& delivery :
       deliver(greeting, peers, contacts_, is_question ? kQuestionPatience : kNewsPatience)) {
    if (delivery.is_gone) gone.push_back(delivery.peer);
  }
  return gone;
}

std::vector<Delivery> Switchboard::inquire(const std::vector<int>& peers, Device device) {
  const Greeting inquiry{.rank = rank_, .purpose = Purpose::inquiry, .call_device = device};
  return deliver(inquiry, peers, contacts_, kInquiryPatience);
}

std::optional<int> Switchboard::dead_rank() const {
  const int dead = dead_rank_;
  return dead >= 0 ? std::optional(dead) : std::nullopt;
}

bool Switchboard::record_death(int peer) {
  int nobody = -1;
  return dead_rank_.compare_exchange_strong(nobody, peer);
}

void Switchboard::spread_death(int peer) {
  if (peer < 0 || peer >= ranks() || has_failed() || dead_rank()) return;
  // A firewall may have reset the lifeline for its silence.
  if (inquire({peer}, Device::cpu)[0].reply || !record_death(peer)) return;
  deliver({.rank = peer, .purpose = Purpose::death}, peers(), contacts_, kNewsPatience);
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
  Greeting news{.purpose = Purpose::failure};
  news.set_text(cause);
  try {
    tell(peers(), news);
  } catch (const std::exception&) {  // out of descriptors or memory
    news.purpose = Purpose::plea;
    end_lifeline(news);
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
    cause_ = cause + footnote_;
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

void Switchboard::reply_to_inquiry(const Visitor& visitor) const {
  const std::optional<Signature> last = history_.last(visitor.greeting.call_device);
  Greeting reply{.rank = rank_, .call_number = last ? last->number : 0};
  reply.set_text(last ? last->title() : "none");
  send_with_descriptor(visitor.socket, reply.bytes());
}

}  // namespace meshccl
