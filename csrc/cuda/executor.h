// Runs plans on GPU memory: one kernel launch a call, and no host synchronisation.
#pragma once

#include <map>

#include "call/call.h"
#include "cuda/arenas.h"

namespace meshccl::cuda {

class Executor {
 public:
  // Collective.
  Executor(int ordinal, const Members& members);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  // Waits for every kernel on the GPU, since a graph may be replaying one of ours.
  ~Executor();

  // One thread at a time.
  void launch(const Job& job, Stream stream);

  // Whether the calls that were launched, as opposed to captured, are over.
  bool is_idle() const;

  // Why a kernel gave up, if one has.
  std::optional<std::string> fault() const;

  // Ends every kernel that is waiting, now or later.
  void abort() { arenas_.abort(); }

 private:
  void follow_last_launch(Stream stream);

  const Gpu& gpu_;
  Arenas arenas_;
  device::Launch launch_{};
  std::vector<BoundBlock> blocks_;
  std::map<std::pair<const Plan*, bool>, device::Program> programs_;

  Event last_launch_ = nullptr;
  std::optional<Stream> last_stream_;
  uint64_t last_capture_ = 0;
};

}  // namespace meshccl::cuda
