#include "torch/gpu_streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch/errors.h"
#include "torch/interpreter.h"

namespace meshccl {

// The allocator does not know that the side stream uses these tensors. They are held until the
// caller's stream has waited for the call, or the call is seen to be over; recordStream would
// instead delay their reuse and raise peak memory.
struct GpuStreams::InFlight {
  explicit InFlight(CallTensors used)
      : device(used.device()), done(device.type()), tensors(std::move(used)) {}

  // To be destroyed outside any lock, since freeing a tensor may take the GIL.
  std::optional<CallTensors> take_tensors() {
    const std::scoped_lock lock(mutex);
    is_held = false;
    return std::exchange(tensors, std::nullopt);
  }

  c10::Device device;
  c10::Event done;
  uint64_t capture = 0;  // an event of a graph capture cannot be queried
  std::atomic<bool> is_held = true;
  std::mutex mutex;
  std::optional<CallTensors> tensors;
};

namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

uint64_t capture_of(const c10::Stream& stream) {
  return cuda::capture_id(stream.device_index(), static_cast<cuda::Stream>(stream.native_handle()));
}

class GpuWork final : public c10d::Work {
 public:
  // The call's stream must be current: the future records its events there.
  GpuWork(int rank, c10d::OpType type, std::shared_ptr<GpuStreams::InFlight> call,
          std::weak_ptr<Communicator> communicator, const CallTensors& tensors)
      : Work(rank, type),
        call_(std::move(call)),
        communicator_(std::move(communicator)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                         std::vector{call_->device})) {
    // It records on the devices of these storages, and a rank may have no output.
    future_->markCompleted(tensors.outputs(), tensors.storages());
  }

  bool isCompleted() override { return call_->done.query(); }
  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    try {
      if (const auto communicator = communicator_.lock()) communicator->throw_if_failed();
      return nullptr;
    } catch (const GroupError&) {
      return as_torch_error(std::current_exception());
    }
  }

  // As with NCCL, a timeout makes the host wait too.
  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout > kNoTimeout) with_torch_errors([&] { block_host(timeout); });
    synchronize();
    if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
    return true;
  }

  void synchronize() override {
    call_->done.block(current_stream(call_->device));
    call_->take_tensors();
    Work::synchronize();
  }

  void blockCurrentStream() override { synchronize(); }
  std::vector<at::Tensor> result() override { return future_->value().toTensorVector(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  void block_host(Milliseconds timeout) {
    const Clock::time_point deadline = Clock::now() + timeout;
    while (!isCompleted()) {
      if (Clock::now() > deadline) {
        throw GroupError(concat("wait() timed out after ", seconds_in(timeout),
                                " s; the call goes on, and can be waited for again"));
      }
      check_interrupt();
      std::this_thread::sleep_for(Milliseconds(1));
    }
  }

  std::shared_ptr<GpuStreams::InFlight> call_;
  std::weak_ptr<Communicator> communicator_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace

void GpuStreams::run(Communicator& communicator, std::span<Job> jobs, const CallTensors& tensors) {
  const c10::Stream stream = current_stream(tensors.device());
  communicator.launch(jobs, stream.device_index(), stream.native_handle());
  tensors.finish();
  release_finished(stream);
}

c10::intrusive_ptr<c10d::Work> GpuStreams::submit(const std::shared_ptr<Communicator>& communicator,
                                                  std::span<Job> jobs, const CallTensors& tensors,
                                                  int rank, c10d::OpType type) {
  const c10::Device device = tensors.device();
  const c10::Stream side = side_stream(device);
  c10::Event inputs_ready(device.type());
  inputs_ready.record(current_stream(device));
  inputs_ready.block(side);

  const c10::StreamGuard on_side(side);
  run(*communicator, jobs, tensors);
  const auto call = std::make_shared<InFlight>(tensors);
  call->done.record(side);
  call->capture = capture_of(side);
  {
    const std::scoped_lock lock(mutex_);
    in_flight_.push_back(call);
  }
  return c10::make_intrusive<GpuWork>(rank, type, call, communicator, tensors);
}

c10::Stream GpuStreams::side_stream(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  if (!side_ || side_->device() != device) {
    side_ = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true);
  }
  return *side_;
}

// Calls that nobody waits for, as DDP's, let go of their tensors at a later call.
void GpuStreams::release_finished(const c10::Stream& current) {
  std::vector<std::optional<CallTensors>> released;
  const std::scoped_lock lock(mutex_);
  latest_ = current;
  if (in_flight_.empty() || capture_of(current) != 0) return;
  while (!in_flight_.empty()) {
    InFlight& oldest = *in_flight_.front();
    if (oldest.is_held && oldest.capture == 0 && !oldest.done.query()) break;
    released.push_back(oldest.take_tensors());
    in_flight_.pop_front();
  }
}

void GpuStreams::synchronize() {
  std::unique_lock lock(mutex_);
  const std::optional<c10::Stream> latest = latest_;
  lock.unlock();
  if (!latest) return;
  current_stream(latest->device()).synchronize();
  latest->synchronize();
  release_finished(*latest);
}

}  // namespace meshccl
