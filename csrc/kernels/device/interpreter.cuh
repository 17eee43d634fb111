// Runs a plan. Each track takes every track_count()-th pass, and talks only to the same track of
// its peers, so tracks need not be resident together.
#pragma once

#include "kernels/device/channels.cuh"
#include "kernels/device/packs.cuh"

namespace meshccl::device {

template <class Wire, class Element>
class Interpreter {
 public:
  MESHCCL_DEVICE explicit Interpreter(const Launch& launch)
      : launch_(launch), program_(launch.program), channels_(launch) {}

  MESHCCL_DEVICE void run() {
    const u32 peer = thread_index();
    const bool keeps_channel = peer < launch_.geometry.ranks;
    const u32 lane = track_index() % program_.lane_count;

    bool ok = barrier_all(!keeps_channel || channels_.open(peer));
    for (pass_ = track_index(); ok && pass_ < launch_.passes; pass_ += track_count()) {
      for (u32 i = program_.first_round[lane]; ok && i < program_.first_round[lane + 1]; ++i) {
        ok = run_round(program_.rounds[i]);
      }
    }
    if (keeps_channel) channels_.close(peer);
    if (!ok) poison_outputs();
  }

 private:
  using Move = Program::Move;
  using Step = Program::Step;

  // Narrow elements take many registers a pack.
  static constexpr int kReduceUnroll = Total<Element>::kCount > 8 ? 1 : Wire::kPacksInFlight;

  struct Message {
    bool exists = false;
    u32 signature = 0;
  };

  // Returns the same to every thread.
  MESHCCL_DEVICE bool run_round(const Program::Round round) {
    const u32 first_combine = round.first_step + round.send_count;
    const u32 end = round.first_step + round.step_count;
    const u32 peer = thread_index();
    const Message outgoing = message_with(peer, round.first_step, first_combine);
    const Message incoming = message_with(peer, first_combine, end);

    if (!barrier_all(!outgoing.exists || channels_.await_room(peer))) return false;
    for (u32 i = round.first_step; i < first_combine; ++i) send(program_.steps[i]);
    if constexpr (Wire::kFlagsOrderData) barrier();
    if (outgoing.exists) channels_.announce(peer, outgoing.signature);

    // This barrier also lets the combines overwrite what the sends read.
    if (!barrier_all(!incoming.exists || channels_.await_header(peer, incoming.signature))) {
      return false;
    }
    bool ok = true;
    for (u32 i = first_combine; ok && i < end; ++i) ok = combine(program_.steps[i]);
    if (!barrier_all(ok)) return false;

    if (outgoing.exists) channels_.count_sent(peer);
    if (incoming.exists) channels_.count_received(peer);
    return true;
  }

  // The message to or from `peer` among some steps.
  MESHCCL_DEVICE Message message_with(u32 peer, u32 first_step, u32 end) const {
    if (peer >= launch_.geometry.ranks || peer == launch_.rank) return {};
    for (u32 i = first_step; i < end; ++i) {
      const Step step = program_.steps[i];
      for (u32 j = 0; j < step.rank_count; ++j) {
        if (rank_of(step, j) == peer) return {!is_finished(step), signature_of(step)};
      }
    }
    return {};
  }

  // Covers the blocks' lengths, which in an all-to-all only the two ends of a message know.
  MESHCCL_DEVICE u32 signature_of(Step step) const {
    u64 hash = launch_.signature;
    for (u32 i = 0; i < step.move_count; ++i) {
      hash = hash * 31 + launch_.blocks[move_of(step, i).block].bytes;
    }
    return u32(hash) ^ u32(hash >> 32);
  }

  // A step whose blocks all ended in earlier passes sends no more messages.
  MESHCCL_DEVICE bool is_finished(Step step) const {
    for (u32 i = 0; i < step.move_count; ++i) {
      if (slice_bytes(move_of(step, i).block) > 0) return false;
    }
    return pass_ > 0 && step.move_count > 0;
  }

  MESHCCL_DEVICE void send(Step step) const {
    if (is_finished(step)) return;
    u32 first_pack = 0;
    for (u32 i = 0; i < step.move_count; ++i) {
      const Move move = move_of(step, i);
      const u32 bytes = slice_bytes(move.block);
      const u8* from = address(move.block, move.from);
      for_packs<Wire::kPacksInFlight>(bytes, [&](const auto& each) {
        Pack packs[Wire::kPacksInFlight];
        each([&](int k, u32 index) { packs[k] = load_pack(from, bytes, index); });
        for (u32 j = 0; j < step.rank_count; ++j) {
          const u32 peer = rank_of(step, j);
          u8* slot = channels_.outgoing_slot(peer);
          const u64 message = channels_.next_sent(peer);
          each([&](int k, u32 index) { Wire::put(slot, first_pack + index, message, packs[k]); });
        }
      });
      first_pack += packs_in(bytes);
    }
    for (u32 j = 0; j < step.rank_count; ++j) {
      const u32 peer = rank_of(step, j);
      Wire::finish(channels_.outgoing_slot(peer), first_pack, channels_.next_sent(peer));
    }
  }

  MESHCCL_DEVICE bool combine(Step step) const {
    bool ok = true;
    u32 first_pack = 0;
    for (u32 i = 0; ok && i < step.move_count; ++i) {
      const Move move = move_of(step, i);
      const bool is_copy = step.rank_count == 1 && move.scale == Program::Scale::none;
      ok = is_copy ? copy(rank_of(step, 0), move, first_pack) : reduce(step, move, first_pack);
      first_pack += packs_in(slice_bytes(move.block));
    }
    return ok;
  }

  MESHCCL_DEVICE bool copy(u32 source, Move move, u32 first_pack) const {
    const u32 bytes = slice_bytes(move.block);
    u8* to = address(move.block, move.to);
    if (source == launch_.rank && to == address(move.block, move.from)) return true;
    bool ok = true;
    for_packs<Wire::kPacksInFlight>(bytes, [&](const auto& each) {
      Pack packs[Wire::kPacksInFlight] = {};
      ok = ok && read(source, move, first_pack, each, packs);
      each([&](int k, u32 index) { store_pack(to, bytes, index, packs[k]); });
    });
    return ok;
  }

  MESHCCL_DEVICE bool reduce(Step step, Move move, u32 first_pack) const {
    const Reduction& reduction = launch_.reduction;
    const u32 bytes = slice_bytes(move.block);
    u8* to = address(move.block, move.to);
    bool ok = true;
    for_packs<kReduceUnroll>(bytes, [&](const auto& each) {
      Total<Element> totals[kReduceUnroll] = {};
      for (u32 j = 0; j < step.rank_count; ++j) {
        Pack packs[kReduceUnroll] = {};
        ok = ok && read(rank_of(step, j), move, first_pack, each, packs);
        each([&](int k, u32 /*index*/) {
          if (j == 0) totals[k] = Total<Element>(packs[k]);
          if (j > 0) totals[k].fold(reduction.op, Total<Element>(packs[k]));
        });
      }
      each([&](int k, u32 index) {
        if (move.scale == Program::Scale::multiply) totals[k].multiply(reduction.factor);
        if (move.scale == Program::Scale::divide) totals[k].divide(reduction.divisor);
        store_pack(to, bytes, index, totals[k].pack());
      });
    });
    return ok;
  }

  // This thread's packs of one source: this rank's own value, or a peer's message.
  template <class Each>
  MESHCCL_DEVICE bool read(u32 source, Move move, u32 first_pack, const Each& each,
                           Pack* packs) const {
    if (source == launch_.rank) {
      const u8* from = address(move.block, move.from);
      const u32 bytes = slice_bytes(move.block);
      each([&](int k, u32 index) { packs[k] = load_pack(from, bytes, index); });
      return true;
    }
    const u8* slot = channels_.incoming_slot(source);
    const u64 message = channels_.next_received(source);
    bool ok = true;
    each([&](int k, u32 index) {
      ok = ok && Wire::get(launch_, source, slot, first_pack + index, message, packs[k]);
    });
    return ok;
  }

  // All-ones is NaN in every floating-point format.
  MESHCCL_DEVICE void poison_outputs() {
    if (launch_.poison == Poison::nothing) return;
    for (pass_ = track_index(); pass_ < launch_.passes; pass_ += track_count()) {
      for (u32 block = 0; block < launch_.block_count; ++block) {
        const Block& where = launch_.blocks[block];
        const bool is_own = where.input == where.output && launch_.poison != Poison::all_blocks;
        if (where.output == nullptr || is_own) continue;
        const u32 bytes = slice_bytes(block);
        for (u32 index = thread_index(); index < packs_in(bytes); index += thread_count()) {
          store_pack(address(block, Program::kOutput), bytes, index, {{~0U, ~0U, ~0U, ~0U}});
        }
      }
    }
  }

  // Deals the packs of a range to the threads, `kUnroll` at a time so that their loads overlap.
  // `body(each)` gets one helping, and `each(f)` calls f(k, index) for the k-th pack in it.
  template <int kUnroll, class Body>
  static MESHCCL_DEVICE void for_packs(u32 bytes, Body body) {
    const u32 packs = packs_in(bytes);
    for (u32 first = thread_index(); first < packs; first += kUnroll * thread_count()) {
      body([&](auto action) {
#pragma unroll
        for (int k = 0; k < kUnroll; ++k) {
          const u32 index = first + k * thread_count();
          if (index < packs) action(k, index);
        }
      });
    }
  }

  static MESHCCL_DEVICE u32 packs_in(u32 bytes) { return (bytes + kPackBytes - 1) / kPackBytes; }
  MESHCCL_DEVICE u32 rank_of(Step step, u32 i) const { return program_.ranks[step.first_rank + i]; }
  MESHCCL_DEVICE Move move_of(Step step, u32 i) const {
    return program_.moves[step.first_move + i];
  }

  MESHCCL_DEVICE u32 slice_bytes(u32 block) const {
    const u64 offset = pass_ * launch_.slice_bytes;
    const u64 bytes = launch_.blocks[block].bytes;
    if (bytes <= offset) return 0;
    return bytes - offset < launch_.slice_bytes ? u32(bytes - offset) : launch_.slice_bytes;
  }

  MESHCCL_DEVICE u8* address(u32 block, u8 place) const {
    const u64 offset = pass_ * launch_.slice_bytes;
    if (place == Program::kInput) return const_cast<u8*>(launch_.blocks[block].input) + offset;
    if (place == Program::kOutput) return launch_.blocks[block].output + offset;
    const u64 slot = place - Program::kFirstScratchSlot;
    return launch_.arenas[launch_.rank] + launch_.geometry.scratch_offset(track_index()) +
           slot * launch_.slice_bytes;
  }

  const Launch& launch_;
  const Program& program_;
  Channels<Wire> channels_;
  u64 pass_ = 0;
};

}  // namespace meshccl::device
