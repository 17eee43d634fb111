// Groups whose ranks are threads, so that a sanitizer sees every side of every access. Each group
// mixes calls, and most end in a fault. The seed fixes the calls, but not the threads' timing.
//
//   mix_tool FIRST_SEED GROUPS    prints a line for each group, and stops at the first complaint
//   mix_tool FLAW                 see flaws.h
#include <latch>
#include <thread>

#include "core/memory_store.h"
#include "sanitized/expect.h"
#include "sanitized/mix/flaws.h"
#include "sanitized/mix/player.h"

namespace meshccl {
namespace {

constexpr Milliseconds kLongTimeout{60'000};
constexpr Milliseconds kShortTimeout{100};
constexpr int kCalls = 60;
constexpr int kEndless = std::numeric_limits<int>::max();

enum class Fault : uint8_t { none, abort, disagreement, timeout, leaving };
constexpr std::array kFaultNames{"none", "abort", "disagreement", "timeout", "leaving"};

class Match {
 public:
  // Ten seeds in a row have every fault on both transports.
  explicit Match(uint64_t seed)
      : seed_(seed),
        fault_(static_cast<Fault>(seed % kFaultNames.size())),
        transport_(seed % 2 == 0 ? Transport::shm : Transport::tcp),
        ranks_(Dice(seed).between(2, 5)),
        culprit_(Dice(seed + 1).below(ranks_)),
        others_done_(ranks_ - 1) {}

  std::string title() const {
    return concat("seed=", seed_, " ranks=", ranks_,
                  " transport=", transport_ == Transport::shm ? "shm" : "tcp",
                  " fault=", kFaultNames[static_cast<size_t>(fault_)]);
  }

  void run() {
    std::vector<std::jthread> threads;
    threads.reserve(ranks_);
    for (int rank = 0; rank < ranks_; ++rank) threads.emplace_back([this, rank] { play(rank); });
  }

 private:
  void play(int rank) {
    GroupOptions options{rank, ranks_, kLongTimeout};
    options.settings.transport = transport_;
    Player player(store_, options);
    const std::string failure =
        fault_ == Fault::abort ? play_until_aborted(player, rank) : play_to_the_end(player, rank);
    const bool is_spared = fault_ == Fault::none || (rank == culprit_ && culprit_skips_call());
    expect(is_spared || mentions(failure, expected_cause()), "rank ", rank, " should be told '",
           expected_cause(), "', not '", failure, "'");
    expect(fault_ != Fault::none || failure.empty(), failure);
    if (rank != culprit_) others_done_.count_down();
  }

  bool culprit_skips_call() const { return fault_ == Fault::timeout || fault_ == Fault::leaving; }

  std::string expected_cause() const {
    if (fault_ == Fault::abort) return concat("rank ", culprit_, " aborted");
    if (fault_ == Fault::leaving) return concat("rank ", culprit_, " has exited");
    return fault_ == Fault::timeout ? "timed out" : "ranks disagree";
  }

  // Collectives on this thread and transfers on another. Gives the failure that ended them.
  std::string mix_calls(Player& player, int calls) const {
    std::string of_transfers;
    std::jthread transfers([&] {
      of_transfers = failure_of([&] { player.play_transfers(Dice(seed_ + 2), calls / 6); });
    });
    const std::string failure = failure_of([&] { player.play_collectives(Dice(seed_), calls); });
    transfers.join();
    return failure.empty() ? of_transfers : failure;
  }

  std::string play_until_aborted(Player& player, int rank) const {
    const std::jthread aborter([&] {
      if (rank != culprit_) return;
      while (count_of(player.communicator().history().recent()) < Dice(seed_).below(kCalls)) {
        std::this_thread::sleep_for(Milliseconds(1));
      }
      player.communicator().abort();
    });
    return mix_calls(player, kEndless);
  }

  // The fault comes in one more call. A rank that is ahead may fail another's earlier ones.
  std::string play_to_the_end(Player& player, int rank) {
    std::string failure = mix_calls(player, kCalls);
    if (!failure.empty() || fault_ == Fault::none) return failure;
    if (rank == culprit_ && culprit_skips_call()) {
      if (fault_ == Fault::timeout) others_done_.wait();
      return "";
    }
    Values values(rank == culprit_ ? 9 : 8);
    const Milliseconds timeout = fault_ == Fault::timeout ? kShortTimeout : kLongTimeout;
    return failure_of([&] { player.sum(region_of(values), timeout); });
  }

  uint64_t seed_;
  Fault fault_;
  Transport transport_;
  int ranks_;
  int culprit_;
  std::latch others_done_;
  MemoryStore store_;
};

// Before there are threads, since ThreadSanitizer sees no guard in a folder that is not
// instrumented.
void initialise_statics() {
  MemoryStore store;
  Player(store, {0, 1, kLongTimeout}).play_collectives(Dice(0), kCalls);
}

}  // namespace
}  // namespace meshccl

int main(int count, char** arguments) try {
  using namespace meshccl;
  initialise_statics();
  if (count == 2) {
    commit_flaw(arguments[1]);
    return 0;
  }
  const uint64_t first = std::stoull(arguments[1]);
  for (uint64_t seed = first; seed < first + std::stoull(arguments[2]); ++seed) {
    Match match(seed);
    std::cout << match.title() << '\n' << std::flush;
    match.run();
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
