// How a switchboard asks after its peers, records the group's failure, and spreads the news.
#include <algorithm>
#include <cerrno>
#include <thread>

#include "base/numbers.h"
#include "host/socket.h"
#include "host/switchboard.h"

namespace meshccl {
namespace {

// A peer that is cut off holds a caller up this long, so they are short enough for Ctrl-C.
constexpr Milliseconds kQuestionPatience{250};
constexpr Milliseconds kNewsPatience{500};

// Whoever takes longer to reply counts as stopped.
constexpr Milliseconds kInquiryPatience{1000};

}  // namespace

std::string describe_lost(int peer) {
  return concat("rank ", peer, " has exited or left the group; see its output for the reason");
}

std::string describe_leaving(int rank) {
  return concat(
      "rank ", rank,
      " left the group with a call pending; wait for calls before destroying their group");
}

void Switchboard::throw_if_hopeless(Clock::duration waited, bool holds_up_leaving) const {
  const std::optional<int> dead = dead_rank();
  if (dead && waited > kPatienceAfterDeath) throw GroupError(describe_lost(*dead));
  if (holds_up_leaving && waited > kLeavingPatience) throw GroupError(describe_leaving(rank_));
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

void Switchboard::reply_to_inquiry(const Visitor& visitor) const {
  const std::optional<Signature> last = history_.last(visitor.greeting.call_device);
  Greeting reply{.rank = rank_, .call_number = last ? last->number : 0};
  reply.set_text(last ? last->title() : "none");
  send_with_descriptor(visitor.socket, reply.bytes());
}

}  // namespace meshccl
