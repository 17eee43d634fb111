#include "host/waiter.h"

#include <sched.h>

#include <set>

#include "base/error.h"

namespace meshccl {
namespace {

constexpr uint64_t kTurnsBetweenClockReads = 16;
constexpr Milliseconds kFirstQuestion{500};
constexpr Milliseconds kBetweenQuestions{1000};

using std::chrono::microseconds;

// Where ranks outnumber cores, the peer is most likely waiting for this very core.
constexpr Patience kCrowdedPatience{.spin = microseconds(0), .yield = microseconds(100)};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

// Waking from sleep costs tens of microseconds, so a caller, which has nothing else to do, tries
// for several times that.
Patience Patience::of_caller(bool is_crowded) {
  return is_crowded ? kCrowdedPatience : Patience{microseconds(20), microseconds(500)};
}

// A progress thread shares its core with the computation it overlaps.
Patience Patience::in_background(bool is_crowded) {
  return is_crowded ? kCrowdedPatience : Patience{microseconds(5), microseconds(50)};
}

std::string name_peers(std::span<const Stall> stalls) {
  std::set<int> peers;
  for (const Stall& stall : stalls) peers.insert(stall.peer);
  return concat(peers.size() == 1 ? "rank " : "ranks ", join(peers, ", "));
}

Greeting question_about(const Signature& call) {
  Greeting question{.purpose = Purpose::question,
                    .call_device = call.device,
                    .call_number = call.number,
                    .call_digest = call.digest};
  question.set_text(call.description());
  return question;
}

std::string describe_disagreement(int peer, const Signature& own) {
  return concat("rank ", peer, " made another call than ", own.description(),
                "; ranks must make the same calls, with the same sizes, in the same order");
}

Clock::duration Waiter::wait(std::span<const Stall> stalls) {
  if (turns_++ == 0) {
    since_ = Clock::now();
    waited_ = {};
    next_question_ = kFirstQuestion;
    lost_peer_.reset();
  }
  if (waited_ < patience_.spin) {
    relax();
    if (turns_ % kTurnsBetweenClockReads != 0) return waited_;
  } else if (waited_ < patience_.spin + patience_.yield) {
    sched_yield();
  } else {
    if (lost_peer_ && waited_ > lost_at_ + kGrace) throw GroupError(describe_lost(*lost_peer_));
    if (waited_ > next_question_) ask(stalls);
    sleep(stalls);
  }
  return waited_ = Clock::now() - since_;
}

void Waiter::sleep(std::span<const Stall> stalls) {
  const Doorbell& doorbell = switchboard_.doorbell(service_);
  std::vector<pollfd> watches{{doorbell.descriptor(), POLLIN, 0}};
  bool is_stuck = true;
  for (const Stall& stall : stalls) {
    if (stall.channel == nullptr) continue;
    pollfd watch{};
    if (!stall.channel->prepare_to_sleep(stall.direction, watch)) {
      is_stuck = false;
    } else if (!stall.channel->is_closed(stall.direction)) {
      watches.push_back(watch);
    } else if (stall.is_essential && !lost_peer_) {
      lost_peer_ = stall.peer;
      lost_at_ = waited_;
    }
  }
  if (is_stuck) poll(watches.data(), watches.size(), kWaitSlice.count());
  if (watches[0].revents != 0) doorbell.silence();
  for (const Stall& stall : stalls) {
    if (stall.channel != nullptr) stall.channel->wake_up();
  }
  switchboard_.throw_if_failed();
  // Looking for an interrupt may mean taking a lock that other threads hold for long.
  if (waited_ >= kWaitSlice) switchboard_.check();
}

// Ranks that disagree about a call may choose different algorithms and never read each other's
// messages, so each peer is asked once. One that has no channel to close is asked again and again,
// since only a refused connection shows its death.
void Waiter::ask(std::span<const Stall> stalls) {
  const bool is_first = next_question_ == kFirstQuestion;
  next_question_ = waited_ + kBetweenQuestions;
  std::set<int> asked;
  std::set<int> unconnected;
  for (const Stall& stall : stalls) {
    if (stall.channel == nullptr && stall.is_essential) unconnected.insert(stall.peer);
    if (unconnected.contains(stall.peer) || (is_first && call_)) asked.insert(stall.peer);
  }
  const Greeting question = call_ ? question_about(*call_) : Greeting{.purpose = Purpose::question};
  for (const int gone : switchboard_.tell({asked.begin(), asked.end()}, question)) {
    if (lost_peer_ || !unconnected.contains(gone)) continue;
    lost_peer_ = gone;
    lost_at_ = Clock::now() - since_;
  }
}

}  // namespace meshccl
