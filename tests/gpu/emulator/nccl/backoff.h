// Waiting that leaves the cores to the other ranks.
#pragma once

#include <chrono>
#include <thread>

namespace emulator::nccl {

class Backoff {
 public:
  void reset() { turns_ = 0; }

  void wait() {
    if (++turns_ < kTurnsBeforeSleep) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

 private:
  static constexpr size_t kTurnsBeforeSleep = 64;

  size_t turns_ = 0;
};

}  // namespace emulator::nccl
