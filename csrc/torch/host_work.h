// An asynchronous call that one of our threads sees to its end: any on CPU tensors, and those on
// CUDA tensors for which the host waits. Its results do not depend on anyone waiting for it.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/group.h"
#include "torch/interpreter.h"
#include "torch/profiled_call.h"
#include "torch/tensors.h"

namespace meshccl {

class HostWork final : public c10d::Work {
 public:
  HostWork(const Group& group, int rank, c10d::OpType type, CallTensors tensors);

  // What the core calls when it is done, once. It takes no GIL, and keeps no hold on the work.
  using OnDone = std::function<void(int peer, std::exception_ptr error)>;
  OnDone on_done();

  // A collective starts in one of these ways. `submit` queues it, once, when its turn has come.
  using Submit = std::function<void(CallQueue::OnDone)>;
  void start(CallOrder& order, Milliseconds timeout, Submit submit);

  // `steps` makes blocking calls, on a thread of the pool, which together take this call's turn.
  void start_steps(CallOrder& order, Milliseconds timeout, std::function<void()> steps);

  void end_with_call(std::unique_ptr<ProfiledCall> profiled);
  CallTensors& tensors() { return tensors_; }

  bool wait(std::chrono::milliseconds timeout) override;
  int sourceRank() const override { return peer_; }
  std::vector<at::Tensor> result() override { return tensors_.outputs(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  // Returns whether a future is still to be completed.
  bool conclude(int peer, std::exception_ptr error);
  void block(Milliseconds timeout);
  void run_callbacks();
  void complete_future();
  void note_failure_reported() const;

  CallTensors tensors_;
  std::weak_ptr<Communicator> communicator_;
  std::shared_ptr<Completions> completions_;
  std::shared_ptr<FutureWatch> watch_;
  std::shared_ptr<CallOrder> order_;  // null for a send or receive, which holds up nothing
  CarriedAlgorithm algorithm_;
  int peer_ = -1;

  std::mutex outcome_mutex_;
  bool is_concluded_ = false;
  std::exception_ptr error_;
  std::unique_ptr<ProfiledCall> profiled_;

  // Made on request. The last two last until its callbacks have run.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::shared_ptr<CallOrder::Gap> gap_;
  FutureWatch::Ticket ticket_;
};

}  // namespace meshccl
