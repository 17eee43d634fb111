#include "cuda/program.h"

#include "base/error.h"
#include "cuda/executor.h"

namespace meshccl::cuda {
namespace {

using device::Program;

class Packer {
 public:
  Packer(Program& program, bool divides) : program_(program), divides_(divides) {}

  void add_lane(const PlanLane& lane) {
    require(program_.lane_count < Program::kMaxLanes, kTooLarge);
    for (const PlanRound& round : lane) {
      const u8 first_step = steps_;
      for (const Step& send : round.sends) add_step(send);
      for (const Step& combine : round.combines) add_step(combine);
      require(rounds_ < Program::kMaxRounds, kTooLarge);
      program_.rounds[rounds_++] = {first_step, static_cast<u8>(round.sends.size()),
                                    static_cast<u8>(steps_ - first_step)};
    }
    program_.first_round[++program_.lane_count] = rounds_;
  }

 private:
  static constexpr const char* kTooLarge =
      "the algorithm has too many steps for a CUDA kernel at this rank count; choose another";

  static u8 next(u8& used) {
    require(used < Program::kMaxEntries, kTooLarge);
    return used++;
  }

  static u8 place_code(Place place) {
    if (place.buffer == Buffer::scratch) return Program::kFirstScratchSlot + place.slot;
    return place.buffer == Buffer::input ? Program::kInput : Program::kOutput;
  }

  void add_step(const Step& step) {
    program_.steps[next(steps_)] = {ranks_, static_cast<u8>(step.ranks.size()), moves_,
                                    static_cast<u8>(step.moves.size())};
    for (const int rank : step.ranks) program_.ranks[next(ranks_)] = rank;
    for (const Move& move : step.moves) {
      program_.moves[next(moves_)] = {static_cast<u8>(move.block), place_code(move.from),
                                      place_code(move.to), scale_for(move.scaling, divides_)};
    }
  }

  Program& program_;
  bool divides_;
  u8 rounds_ = 0;
  u8 steps_ = 0;
  u8 moves_ = 0;
  u8 ranks_ = 0;
};

}  // namespace

Program pack_program(const Plan& plan, bool divides) {
  require(plan.blocks.size() <= Program::kMaxBlocks,
          "the algorithm has too many blocks for a CUDA kernel; choose another");
  Program program{};
  const auto code = [](int index) { return index < 0 ? Program::kAbsent : static_cast<u8>(index); };
  for (const PlanBlock& block : plan.blocks) {
    program.blocks[program.block_count++] = {code(block.id), code(block.input_index),
                                             code(block.output_index)};
  }
  Packer packer(program, divides);
  for (const PlanLane& lane : plan.lanes) packer.add_lane(lane);
  return program;
}

}  // namespace meshccl::cuda
