#include "host/courier.h"

#include <algorithm>
#include <cerrno>

#include "base/polling.h"
#include "host/socket.h"

namespace meshccl {
namespace {

constexpr size_t kMostErrandsAtOnce = 128;

class Errand {
 public:
  Errand(int peer, const Contact& contact, const Greeting& greeting)
      : dialling_(contact.address), greeting_(greeting), delivery_{peer} {
    greeting_.token = contact.token;
  }

  // Returns whether it is over.
  bool advance() {
    if (stage_ == Stage::dialling) greet();
    if (stage_ == Stage::listening) listen();
    return stage_ == Stage::over;
  }

  const Delivery& delivery() const { return delivery_; }

 private:
  enum class Stage : uint8_t { dialling, listening, over };

  void greet() {
    const int state = dialling_.await(Clock::now());
    if (state == EINPROGRESS) return;
    delivery_.is_gone = state == ECONNREFUSED;
    const bool is_sent = state == 0 && send_with_descriptor(dialling_.socket(), greeting_.bytes());
    stage_ = is_sent && greeting_.purpose == Purpose::inquiry ? Stage::listening : Stage::over;
  }

  void listen() {
    const Hearing hearing = reply_.read_from(dialling_.socket());
    if (hearing == Hearing::whole) delivery_.reply = reply_.greeting;
    if (hearing != Hearing::partial) stage_ = Stage::over;
  }

  Dialling dialling_;
  Greeting greeting_;
  IncomingGreeting reply_;
  Delivery delivery_;
  Stage stage_ = Stage::dialling;
};

}  // namespace

std::vector<Delivery> deliver(const Greeting& greeting, std::span<const int> peers,
                              std::span<const Contact> contacts, Milliseconds patience) {
  std::vector<Delivery> deliveries;
  while (!peers.empty()) {
    std::vector<Errand> errands;
    for (const int peer : peers.first(std::min(kMostErrandsAtOnce, peers.size()))) {
      errands.emplace_back(peer, contacts[peer], greeting).advance();
    }
    const Clock::time_point deadline = Clock::now() + patience;
    const auto are_over = [&] {
      const bool is_late = Clock::now() > deadline;
      bool all_over = true;
      for (Errand& errand : errands) all_over &= errand.advance();
      return all_over || is_late;
    };
    poll_until(are_over, [] {});
    for (const Errand& errand : errands) deliveries.push_back(errand.delivery());
    peers = peers.subspan(errands.size());
  }
  return deliveries;
}

}  // namespace meshccl
