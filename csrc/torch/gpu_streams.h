// Orders a group's CUDA calls on torch's streams. Only torch's device-generic classes are used,
// so this links no CUDA library, and runs unchanged on the tests' emulated GPU.
#pragma once

#include <c10/core/Event.h>

#include <list>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm/communicator.h"
#include "torch/tensors.h"

namespace meshccl {

class GpuStreams {
 public:
  // On the caller's stream.
  void run(Communicator& communicator, std::span<Job> jobs, const CallTensors& tensors);

  // On a side stream that first waits for the caller's. `wait()` blocks a stream, not the host.
  c10::intrusive_ptr<c10d::Work> submit(const std::shared_ptr<Communicator>& communicator,
                                        std::span<Job> jobs, const CallTensors& tensors, int rank,
                                        c10d::OpType type);

  // Blocks the host until the current stream and the group's calls are done, if it has made any.
  void synchronize();

  struct InFlight;

 private:
  c10::Stream side_stream(c10::Device device);
  void release_finished(const c10::Stream& current);

  std::mutex mutex_;
  std::optional<c10::Stream> side_;
  std::optional<c10::Stream> latest_;  // of the latest call, which follows all earlier ones
  std::list<std::shared_ptr<InFlight>> in_flight_;
};

}  // namespace meshccl
