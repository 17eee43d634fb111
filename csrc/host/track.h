// Works through some of a call's passes, on channels and scratch of its own.
#pragma once

#include "host/party.h"
#include "host/waiter.h"
#include "kernels/fold.h"

namespace meshccl {

// What the tracks of one call share.
struct Run {
  const Job& job;
  std::span<const BoundBlock> blocks;
  Slicing slicing;
  size_t tracks;
  FoldKernel kernel;
  uint64_t label;
  bool streams;  // the output would not stay in the cache, and is not there to begin with
};

// A peer's message belongs to another call than this rank's.
struct Disagreement : std::exception {
  Disagreement(int with, size_t expected) : peer(with), expected_bytes(expected) {}

  int peer;  // its rank in the group
  size_t expected_bytes;
};

class Track {
 public:
  Track(Switchboard& switchboard, const Party& party, int index, ChannelShape shape);

  // Takes passes `index`, `index` + run.tracks, and so on.
  void start(const Run& run);
  bool is_done() const { return pass_ >= run_->slicing.passes; }

  // Does all that can be done without waiting, and adds the reasons for stopping to `stalls`.
  // Returns whether anything moved. Throws a Disagreement.
  bool advance(std::vector<Stall>& stalls);

 private:
  struct Peer {
    std::unique_ptr<Channel> channel;
    uint64_t sent_through = 0;  // the latest round that has its message to this peer sent
  };

  const PlanLane& lane() const;
  void begin_round();
  bool try_sends(const PlanRound& round, std::vector<Stall>& stalls);
  bool try_combine(const Step& step, std::vector<Stall>& stalls);
  bool try_receive(const Step& step, const Header& expected, std::byte* landing,
                   std::vector<Stall>& stalls);
  void prepare_replies(const Step& step);
  void fold_moves(const Step& step);

  Channel* channel_to(int peer);
  Header header_for(const Step& step) const;
  bool is_finished(const Step& step, const Header& header) const;
  size_t bytes_of(const Move& move) const;
  std::byte* address(int block, Location location);

  Switchboard& switchboard_;
  const Party& party_;
  Line line_;
  ChannelShape shape_;
  int rank_;
  std::vector<Peer> peers_;
  std::vector<std::byte> scratch_;

  const Run* run_ = nullptr;
  size_t pass_ = 0;
  size_t round_ = 0;
  uint64_t rounds_begun_ = 0;  // in all calls
  bool sends_done_ = false;
  std::vector<uint64_t> combined_in_;  // the latest round in which each combine was done
  bool has_moved_ = false;

  // Kept between steps, so that a repeated call allocates nothing.
  std::vector<Piece> pieces_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;  // the block's location, then the replies
  std::vector<int> replied_to_;
};

}  // namespace meshccl
