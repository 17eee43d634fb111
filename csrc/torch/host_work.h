// An asynchronous call that one of our threads sees to its end: any on CPU tensors, and those on
// CUDA tensors for which the host waits. Its results do not depend on anyone waiting for it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/completions.h"
#include "torch/interpreter.h"
#include "torch/tensors.h"

namespace meshccl {

class HostWork final : public c10d::Work {
 public:
  HostWork(int rank, c10d::OpType type, CallTensors tensors);

  // What the core calls when it is done, once. It takes no GIL, and keeps no hold on the work.
  using OnDone = std::function<void(int peer, std::exception_ptr error)>;
  OnDone on_done(std::shared_ptr<Completions> completions);

  CallTensors& tensors() { return tensors_; }

  bool wait(std::chrono::milliseconds timeout) override;
  int sourceRank() const override { return peer_; }
  std::vector<at::Tensor> result() override { return tensors_.outputs(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  // Returns whether a future is still to be completed.
  bool conclude(int peer, std::exception_ptr error);
  void complete_future();

  CallTensors tensors_;
  CarriedAlgorithm algorithm_;
  int peer_ = -1;

  std::mutex outcome_mutex_;
  bool is_concluded_ = false;
  std::exception_ptr error_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made on request
};

}  // namespace meshccl
