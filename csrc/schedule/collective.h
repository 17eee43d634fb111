// The collectives, each defined by the blocks that a rank starts with and must end with.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace meshccl {

enum class Collective : uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast,
  reduce,
  scatter,
  gather,
  barrier,
};

inline constexpr std::array<std::string_view, 9> kCollectiveNames{
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast",
    "reduce",     "scatter",    "gather",         "barrier"};

inline std::string_view name_of(Collective collective) {
  return kCollectiveNames[static_cast<size_t>(collective)];
}

Collective collective_named(std::string_view name);
bool reduces(Collective collective);
bool has_root(Collective collective);

// Whether an algorithm may cut the vector as it likes. Otherwise block i belongs to rank i.
bool is_cut_freely(Collective collective);

// What a schedule has to solve.
struct Problem {
  Collective collective;
  int ranks;
  int root = 0;
};

// Throws a UsageError for a rank count or a root out of range.
void check(const Problem& problem);

// In an all-to-all, the block that goes from `source` to `target`.
constexpr int pair_block(int source, int target, int ranks) {
  return source * ranks + target;
}

// The blocks in a rank's input and output, in memory order, when the vector has `blocks` of them.
std::vector<int> input_blocks(const Problem& problem, int rank, int blocks);
std::vector<int> output_blocks(const Problem& problem, int rank, int blocks);

}  // namespace meshccl
