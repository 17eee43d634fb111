// Runs a kernel's grid on the calling thread, with a fiber for each CUDA thread. Fibers take turns
// in an order that is shuffled at every barrier, so code that lacks a barrier goes wrong.
#pragma once

#include <cstddef>
#include <functional>

namespace emulator {

constexpr size_t kSharedBytes = 1024;

struct Position {
  unsigned thread;
  unsigned threads;
  unsigned block;
  unsigned blocks;
};

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// For the kernel.
Position position();
void* shared_memory();
bool barrier(bool holds);  // whether all of the block passed true
void spin_turn();

}  // namespace emulator
