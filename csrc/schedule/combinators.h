// Ways to make algorithms out of algorithms, after Chan et al.
#pragma once

#include <functional>
#include <span>

#include "schedule/schedule.h"

namespace meshccl {

Lane then(Lane first, Lane second);

// Backwards in time: a scatter becomes a gather.
Lane reversed(Lane lane);

// Backwards, reducing in rank order where the original copied: an all-gather becomes a
// reduce-scatter, and a broadcast a reduce.
Lane reversed_reducing(Lane lane);

// The same messages as tokens: an all-reduce becomes a barrier.
Lane without_data(Lane lane);

// With no message to `rank`, which has everything already.
Lane sparing(int rank, Lane lane);

// The lane of a rank that sits it out unless it `takes_part`.
Lane only_if(bool takes_part, Lane lane);

// With idle rounds at its end, to keep step with longer lanes of other ranks.
Lane padded(Lane lane, int rounds);

// Wide enough that any rank may keep so many blocks in scratch.
Lane holding(int blocks, Lane lane);

// Each round but the last is answered with tokens, so that a sender serves one peer at a time.
Lane acknowledged(const Lane& lane);

// With `count` copies of `barrier` spread evenly between its rounds; at most one after each.
Lane with_barriers(const Lane& lane, int count, const Lane& barrier);

// Renames rank i to ranks[i], and block i to block(i).
Lane renamed(Lane lane, std::span<const int> ranks, const std::function<int(int)>& block);

// Renames rank i to ranks[i], and block i to all of blocks[i].
Lane with_blocks_expanded(Lane lane, std::span<const int> ranks, const std::vector<Blocks>& blocks);

// Moves an algorithm in which block i belongs to rank i onto these ranks, in this order.
Lane on_ranks(std::span<const int> order, Lane lane);

}  // namespace meshccl
