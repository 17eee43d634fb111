#include "host/reception.h"

#include <poll.h>

#include "host/socket.h"

namespace meshccl {
namespace {

// Ranks greet as soon as they connect; whoever stays silent is not one of them.
constexpr std::chrono::seconds kGreetingTimeout{30};
constexpr size_t kMostStrangers = 256;

}  // namespace

Reception::Reception(std::vector<Descriptor> listeners, Token token, Handlers handlers)
    : listeners_(std::move(listeners)),
      token_(token),
      handlers_(std::move(handlers)),
      thread_([this] { serve(); }) {}

Reception::~Reception() {
  stop_.ring();
  thread_.join();
}

void Reception::serve() {
  pthread_setname_np(pthread_self(), "meshccl-accept");
  try {
    while (sleep()) {
      for (const Descriptor& listener : listeners_) {
        Descriptor socket = accept_from(listener);
        if (socket)
          strangers_.push_back({{{}, std::move(socket), {}}, 0, Clock::now() + kGreetingTimeout});
      }
      strangers_.remove_if([this](Stranger& stranger) { return hear(stranger); });
      while (strangers_.size() > kMostStrangers) strangers_.pop_front();
    }
  } catch (const std::exception& error) {
    listeners_.clear();  // which frees descriptors for telling the others
    strangers_.clear();
    handlers_.on_error(error.what());
  }
}

bool Reception::sleep() {
  std::vector<pollfd> watches{{stop_.descriptor(), POLLIN, 0}};
  for (const Descriptor& listener : listeners_) watches.push_back({listener.get(), POLLIN, 0});
  for (const Stranger& stranger : strangers_) {
    watches.push_back({stranger.visitor.socket.get(), POLLIN, 0});
  }
  poll(watches.data(), watches.size(), strangers_.empty() ? -1 : 1000);
  return watches[0].revents == 0;
}

bool Reception::hear(Stranger& stranger) {
  Visitor& visitor = stranger.visitor;
  const auto greeting = std::as_writable_bytes(std::span(&visitor.greeting, 1));
  const ssize_t count =
      receive_with_descriptor(visitor.socket, greeting.subspan(stranger.received), visitor.memory);
  if (count == 0 || (count < 0 && !should_try_again())) return true;
  if (count > 0) stranger.received += count;
  if (stranger.received < greeting.size()) return Clock::now() > stranger.deadline;
  if (visitor.greeting.token == token_) handlers_.on_visitor(std::move(visitor));
  return true;
}

}  // namespace meshccl
