#include "host/reception.h"

#include <poll.h>
#include <sys/resource.h>

#include <algorithm>

#include "base/threads.h"
#include "host/socket.h"

namespace meshccl {
namespace {

// Ranks greet as soon as they connect; whoever stays silent is not one of them.
constexpr std::chrono::seconds kGreetingTimeout{10};

// Strangers must leave the job its descriptors.
size_t most_strangers() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<size_t>(limit.rlim_cur / 8, 8, 1024);
}

// Takes as long wherever they differ.
bool is_same(const Token& one, const Token& other) {
  return ((one[0] ^ other[0]) | (one[1] ^ other[1])) == 0;
}

}  // namespace

Reception::Reception(std::vector<Descriptor> listeners, Token token, Handlers handlers)
    : listeners_(std::move(listeners)),
      token_(token),
      handlers_(std::move(handlers)),
      thread_(start_thread("meshccl-accept", [this] { serve(); })) {}

Reception::~Reception() {
  stop_.ring();
  thread_.join();
}

void Reception::serve() {
  try {
    while (sleep()) {
      strangers_.remove_if([this](Caller& stranger) { return hear(stranger); });
      for (const Descriptor& listener : listeners_) admit(listener);
      if (lifeline_.socket) hear_lifeline();
    }
  } catch (const std::exception& error) {
    listeners_.clear();  // which frees descriptors for telling the others
    strangers_.clear();
    handlers_.on_error(describe_error(error));
  }
}

bool Reception::sleep() {
  std::vector<pollfd> watches{{stop_.descriptor(), POLLIN, 0}, {lifeline_.socket.get(), POLLIN, 0}};
  for (const Descriptor& listener : listeners_) watches.push_back({listener.get(), POLLIN, 0});
  for (const Caller& stranger : strangers_) watches.push_back({stranger.socket.get(), POLLIN, 0});
  poll(watches.data(), watches.size(), strangers_.empty() ? -1 : 1000);
  return watches[0].revents == 0;
}

// Only some at a time, so that each is heard again before a flood pushes it out.
void Reception::admit(const Descriptor& listener) {
  const size_t most = most_strangers();
  for (size_t i = 0; i < most / 4; ++i) {
    Caller stranger{accept_from(listener), Clock::now() + kGreetingTimeout};
    if (!stranger.socket) return;
    if (!hear(stranger)) strangers_.push_back(std::move(stranger));
    if (strangers_.size() > most) strangers_.pop_front();
  }
}

bool Reception::hear(Caller& stranger) {
  IncomingGreeting& incoming = stranger.incoming;
  const Hearing hearing = incoming.read_from(stranger.socket);
  if (hearing == Hearing::closed) return true;
  if (incoming.received >= sizeof(Token) && !is_same(incoming.greeting.token, token_)) return true;
  if (hearing == Hearing::partial) return Clock::now() > stranger.deadline;

  if (incoming.greeting.purpose == Purpose::lifeline) {
    lifeline_.socket = std::move(stranger.socket);
    lifeline_rank_ = incoming.greeting.rank;
  } else {
    handlers_.on_visitor(
        {incoming.greeting, std::move(stranger.socket), std::move(incoming.attached)});
  }
  return true;
}

void Reception::hear_lifeline() {
  const Hearing hearing = lifeline_.incoming.read_from(lifeline_.socket);
  if (hearing == Hearing::partial) return;
  const Caller ended = std::exchange(lifeline_, {});
  if (hearing == Hearing::closed) return handlers_.on_death(lifeline_rank_);
  handlers_.on_visitor({ended.incoming.greeting, {}, {}});
}

}  // namespace meshccl
