// An asynchronous call that one of our threads sees to its end: any on CPU tensors, and those on
// CUDA tensors for which the host waits. Its results do not depend on anyone waiting for it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/group.h"
#include "torch/interpreter.h"
#include "torch/tensors.h"

namespace meshccl {

class HostWork final : public c10d::Work {
 public:
  HostWork(int rank, c10d::OpType type, CallTensors tensors);

  // What the core calls when it is done, once. It takes no GIL, and keeps no hold on the work.
  using OnDone = std::function<void(int peer, std::exception_ptr error)>;
  OnDone on_done(const Group& group);

  CallTensors& tensors() { return tensors_; }

  bool wait(std::chrono::milliseconds timeout) override;
  int sourceRank() const override { return peer_; }
  std::vector<at::Tensor> result() override { return tensors_.outputs(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  // Returns whether a future is still to be completed.
  bool conclude(int peer, std::exception_ptr error);
  void complete_future();
  void note_failure_reported() const;

  CallTensors tensors_;
  std::weak_ptr<Communicator> communicator_;
  CarriedAlgorithm algorithm_;
  int peer_ = -1;

  std::mutex outcome_mutex_;
  bool is_concluded_ = false;
  std::exception_ptr error_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on request
};

}  // namespace meshccl
