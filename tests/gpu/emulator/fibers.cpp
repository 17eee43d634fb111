#include "fibers.h"

#include <sched.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <list>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "device_memory.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = size_t{32} * 1024;
constexpr size_t kResidentBlocks = 2;  // the rest start when one of these has ended
constexpr unsigned kSpinsPerSwitch = 16;

enum class State : uint8_t { runnable, at_barrier, ended };

struct Block;

struct Fiber {
  Block* block = nullptr;
  Position position{};
  State state = State::runnable;
  unsigned spins = 0;
  ucontext_t context{};
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
};

struct Block {
  std::vector<std::unique_ptr<Fiber>> fibers;
  alignas(16) std::array<unsigned char, kSharedBytes> shared{};
  bool votes = true;
  bool verdict = true;
};

thread_local ucontext_t scheduler;
thread_local Fiber* current = nullptr;
thread_local const std::function<void()>* current_kernel = nullptr;

void fiber_main() {
  (*current_kernel)();
  current->state = State::ended;
}

void start(Block& block, Position position) {
  block.shared.fill(0xab);  // as uninitialised as the real thing
  for (position.thread = 0; position.thread < position.threads; ++position.thread) {
    Fiber& fiber = *block.fibers.emplace_back(std::make_unique<Fiber>());
    fiber.block = &block;
    fiber.position = position;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, fiber_main, 0);
  }
}

size_t count(const Block& block, State state) {
  return std::ranges::count(block.fibers, state, &Fiber::state);
}

// Gives each fiber a turn. Returns false if some are spinning.
bool take_turns(Block& block) {
  thread_local std::minstd_rand shuffler;  // NOLINT(bugprone-random-generator-seed): repeatable
  for (const auto& fiber : block.fibers) {
    if (fiber->state != State::runnable) continue;
    current = fiber.get();
    swapcontext(&scheduler, &fiber->context);
  }
  if (count(block, State::runnable) > 0) return false;
  if (count(block, State::at_barrier) == 0) return true;
  if (count(block, State::ended) > 0) crash("some threads ended while others wait at a barrier");

  block.verdict = std::exchange(block.votes, true);
  for (const auto& fiber : block.fibers) fiber->state = State::runnable;
  std::ranges::shuffle(block.fibers, shuffler);
  return true;
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  current_kernel = &kernel;
  std::list<Block> resident;
  unsigned started = 0;
  while (started < blocks || !resident.empty()) {
    while (started < blocks && resident.size() < kResidentBlocks) {
      start(resident.emplace_back(), {0, threads, started++, blocks});
    }
    bool has_moved = false;
    for (Block& block : resident) has_moved |= take_turns(block);
    resident.remove_if([&](const Block& block) { return count(block, State::ended) == threads; });
    if (!has_moved) sched_yield();
  }
}

Position position() {
  return current->position;
}

void* shared_memory() {
  return current->block->shared.data();
}

bool barrier(bool holds) {
  current->block->votes &= holds;
  current->state = State::at_barrier;
  swapcontext(&current->context, &scheduler);
  return current->block->verdict;
}

void spin_turn() {
  if (++current->spins % kSpinsPerSwitch == 0) swapcontext(&current->context, &scheduler);
}

}  // namespace emulator
