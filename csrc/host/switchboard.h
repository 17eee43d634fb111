// A rank's connections to its group, and the group's failure.
//
// Channels are set up on first use, so a group is cheap. Questions and news of failure go over
// connections made for the occasion, so they cost nothing while all is well.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "host/address.h"
#include "host/channel.h"
#include "host/reception.h"

namespace meshccl {

struct Contact {
  Token token;
  SocketAddress address;      // a Unix socket means shared memory
  SocketAddress unix_socket;  // which only its host can reach
};

// Which of the channels between two ranks.
struct Line {
  Service service;
  int track = 0;
};

class Switchboard {
 public:
  struct Hooks {
    // Gives the cause if a question or a roll call brings one to light. On the reception's thread.
    std::function<std::optional<std::string>(const Greeting&)> answer;
    // Runs once, on whichever thread learns of the failure.
    std::function<void()> on_failure;
    // Called now and then by threads that wait; throws an Interrupt to stop them.
    std::function<void()> check_interrupt;
  };

  Switchboard(int rank, std::vector<Contact> contacts, std::vector<Descriptor> listeners,
              Hooks hooks);

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(contacts_.size()); }

  // One end dials, and can send at once. The other picks up, and gets null until the call has
  // come; its service's doorbell rings when one does.
  std::unique_ptr<Channel> dial(int peer, Line line, const ChannelShape& shape,
                                Milliseconds timeout);
  std::unique_ptr<Channel> pick_up(int peer, Line line, const ChannelShape& shape);
  std::vector<int> callers(Service service);
  const Doorbell& doorbell(Service service) const { return doorbells_[static_cast<int>(service)]; }

  // Passes shared memory to a rank of this host, which gets an empty descriptor until it has come.
  void hand_over(int peer, Line line, const Descriptor& memory, Milliseconds timeout);
  Descriptor take_over(int peer, Line line);

  // Greets each peer on a connection of its own, and returns those that are no longer there.
  std::vector<int> tell(const std::vector<int>& peers, Greeting greeting);

  // A function, which may outlive this, that says whether these peers have stopped listening.
  std::function<bool()> departure_check(const std::vector<int>& peers) const;

  // The first cause stays, and goes to every rank.
  void fail(const std::string& cause);
  std::exception_ptr failed_by(const std::string& cause);  // fails, and gives the first cause
  bool has_failed() const { return has_failed_.load(std::memory_order_acquire); }
  const std::string& cause() const { return cause_; }  // once it has failed
  void throw_if_failed() const;

  // Gives a peer that was just asked a moment to fail the group, with a better cause.
  void await_news() const;

  // After a CUDA call has timed out. The rank that was waited for may only be waiting itself, but
  // each rank knows whether its neighbour has made the call, even if the neighbour is stopped.
  void call_roll(uint64_t call_number);

  // Throws if the group has failed or the user has interrupted this thread.
  void check() const;

 private:
  Descriptor connect(int peer, const SocketAddress& address, Line line, const Descriptor& memory,
                     Milliseconds timeout);
  std::optional<Visitor> take_visitor(int peer, Line line);
  bool record(const std::string& cause);
  void receive(Visitor visitor);

  int rank_;
  std::vector<Contact> contacts_;
  Hooks hooks_;
  std::array<Doorbell, kServiceCount> doorbells_;

  std::mutex mutex_;
  std::map<std::tuple<Service, int, int>, Visitor> waiting_calls_;  // by service, peer and track
  std::string cause_;                                               // constant once failed
  std::atomic<bool> has_failed_ = false;
  std::mutex failing_;  // so that no thread goes on to exit while the news is being sent

  Reception reception_;  // last, as its thread uses the rest
};

// A rank that has gone may have left because another failed. News of that gets this long to come
// before the rank itself is blamed.
constexpr Milliseconds kGrace{250};

// What to say of a rank that has gone.
std::string describe_lost(int peer);

}  // namespace meshccl
