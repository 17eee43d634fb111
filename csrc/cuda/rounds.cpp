#include "cuda/rounds.h"

#include "base/numbers.h"

namespace meshccl::cuda {

void Rounds::run(const Job& job, Stream stream) {
  const Plan& plan = *job.plan;
  job_ = &job;
  inboxes_.resize(site_.members.ranks());
  bind(plan, job.call.input, job.call.output, blocks_);
  slicing_ = slice(plan, courier_.largest_block(job, blocks_), courier_.message_bytes(plan),
                   plan.lanes.size());

  FoldQueue folds(site_.gpu, site_.survey.block_cap(), job.call.reduction, stream);
  for (pass_ = 0; pass_ < slicing_.passes; ++pass_) {
    for (const PlanRound& round : plan.lanes[pass_ % plan.lanes.size()]) {
      list_sends(round);
      list_receives(round);
      courier_.deliver(job, traffic_, folds, stream);
      combine(round, folds);
    }
  }
}

void Rounds::list_sends(const PlanRound& round) {
  traffic_.outgoing.clear();
  traffic_.outgoing_labels.clear();
  for (const Step& send : round.sends) {
    for (const int peer : send.ranks) {
      if (pass_ == 0) traffic_.outgoing_labels.push_back({label_of(send), static_cast<u32>(peer)});
      size_t offset = 0;
      for (const Move& move : send.moves) {
        const size_t bytes = bytes_of(move);
        if (bytes > 0)
          traffic_.outgoing.push_back({peer, address(move.block, move.from), bytes, offset});
        offset += slicing_.slice_bytes;
      }
    }
  }
}

void Rounds::list_receives(const PlanRound& round) {
  traffic_.incoming.clear();
  traffic_.incoming_labels.clear();
  int inboxes_used = 0;
  for (const Step& combine : round.combines) {
    const bool is_direct = lands_in_place(combine);
    for (const int peer : combine.ranks) {
      if (peer == job_->plan->rank) continue;
      if (pass_ == 0)
        traffic_.incoming_labels.push_back({label_of(combine), static_cast<u32>(peer)});
      if (!is_direct) inboxes_[peer] = courier_.inbox(*job_->plan, peer, inboxes_used++);
      size_t offset = 0;
      for (const Move& move : combine.moves) {
        std::byte* to = is_direct ? address(move.block, move.to) : inboxes_[peer] + offset;
        if (bytes_of(move) > 0) traffic_.incoming.push_back({peer, to, bytes_of(move), offset});
        offset += slicing_.slice_bytes;
      }
    }
  }
}

void Rounds::combine(const PlanRound& round, FoldQueue& folds) {
  for (const Step& step : round.combines) {
    if (lands_in_place(step)) continue;
    size_t offset = 0;
    for (const Move& move : step.moves) {
      sources_.clear();
      for (const int source : step.ranks) {
        const bool is_own = source == job_->plan->rank;
        sources_.push_back(is_own ? address(move.block, move.from) : inboxes_[source] + offset);
      }
      folds.fold(address(move.block, move.to), sources_, bytes_of(move),
                 scale_for(move.scaling, job_->call.reduction.divisor != 1));
      offset += slicing_.slice_bytes;
    }
  }
  folds.flush();
}

bool Rounds::lands_in_place(const Step& combine) const {
  const bool is_copy = combine.ranks.size() == 1 && combine.ranks[0] != job_->plan->rank;
  return is_copy && !combine.overwrites_sent && courier_.delivers_anywhere();
}

u32 Rounds::label_of(const Step& step) const {
  return static_cast<u32>(message_label(job_->signature.digest, step, blocks_));
}

std::byte* Rounds::address(int block, Place place) const {
  return slicing_.address(blocks_[block], place, pass_, courier_.scratch());
}

}  // namespace meshccl::cuda
