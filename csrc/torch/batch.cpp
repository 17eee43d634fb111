#include "torch/batch.h"

#include <future>

#include "torch/interpreter.h"

namespace meshccl {
namespace {

class BatchWork final : public c10d::Work {
 public:
  BatchWork(int rank, std::vector<Batch::WorkPtr> works)
      : Work(rank, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override {
    return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
  }

  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    for (const auto& work : works_) {
      if (std::exception_ptr error = work->exception()) return error;
    }
    return nullptr;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    for (const auto& work : works_) work->wait(timeout);
    Work::synchronize();
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }

 private:
  std::vector<Batch::WorkPtr> works_;
};

}  // namespace

void Batch::hold(GpuCircuit& circuit, Job job, CallTensors tensors, c10d::OpType type) {
  held_.push_back({&circuit, std::move(job), std::move(tensors), type});
}

void Batch::add(WorkPtr work) {
  if (work) works_.push_back(std::move(work));
}

Batch::WorkPtr Batch::launch(GpuStreams& streams, const Group& group, int rank) {
  set_up_circuits();
  std::ranges::stable_sort(held_, {}, [](const Transfer& transfer) {
    return std::pair(transfer.job.signature.sender, transfer.job.signature.receiver);
  });
  for (Transfer& transfer : held_) {
    add(streams.submit({*transfer.circuit, {&transfer.job, 1}, transfer.tensors}, group, rank,
                       transfer.type));
  }
  if (works_.size() == 1) return works_[0];
  return c10::make_intrusive<BatchWork>(rank, std::move(works_));
}

// All at once, and on the host, as NCCL connects a batch's peers. Left to the progress threads,
// the first transfers would be launched in any order.
void Batch::set_up_circuits() const {
  std::map<GpuCircuit*, std::future<void>> setting_up;
  for (const Transfer& transfer : held_) {
    GpuCircuit* circuit = transfer.circuit;
    if (circuit->engine() != nullptr || setting_up.contains(circuit)) continue;
    setting_up[circuit] = circuit->begin_set_up(transfer.job);
  }
  for (auto& [circuit, end] : setting_up) {
    while (end.wait_for(kWaitSlice) != std::future_status::ready) check_interrupt();
    end.get();
  }
}

}  // namespace meshccl
