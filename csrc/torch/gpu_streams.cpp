#include "torch/gpu_streams.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch/errors.h"
#include "torch/host_work.h"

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

cuda::Stream handle_of(const c10::Stream& stream) {
  return static_cast<cuda::Stream>(stream.native_handle());
}

uint64_t capture_of(const c10::Stream& stream) {
  return cuda::capture_id(stream.device_index(), handle_of(stream));
}

// To torch, the id of a stream that it has not made is the stream's handle.
c10::Stream side_stream(const GpuBatch& batch) {
  const cuda::Stream handle = batch.circuit.side_stream();
  const c10::Stream side(c10::Stream::UNSAFE, batch.tensors.device(),
                         reinterpret_cast<c10::StreamId>(handle));
  TORCH_CHECK(handle_of(side) == handle,
              "meshccl: this torch numbers external streams in a new way");
  return side;
}

// The side stream waits for the inputs only when the call's turn has come. Otherwise an earlier
// call's later rounds would wait for them too.
c10::intrusive_ptr<c10d::Work> defer(const GpuBatch& batch, const Group& group, int rank,
                                     c10d::OpType type) {
  const c10::Stream side = side_stream(batch);
  const auto inputs_ready = std::make_shared<c10::Event>(side.device_type());
  inputs_ready->record(current_stream(side.device()));

  auto work = c10::make_intrusive<HostWork>(rank, type, std::move(batch.tensors));
  const auto finish = [side, tensors = &work->tensors()] {  // which `on_done` keeps alive
    const c10::StreamGuard on_side(side);
    tensors->finish();
  };
  batch.circuit.submit({batch.jobs.begin(), batch.jobs.end()},
                       {.before = [inputs_ready, side] { inputs_ready->block(side); },
                        .after = finish,
                        .on_done = std::bind_front(work->on_done(group.completions()), rank)});
  return work;
}

class GpuWork final : public c10d::Work {
 public:
  // The call's stream must be current: the future records its events there.
  GpuWork(int rank, c10d::OpType type, std::shared_ptr<GpuStreams::InFlight> call,
          std::weak_ptr<Communicator> communicator, const CallTensors& tensors)
      : Work(rank, type),
        call_(std::move(call)),
        communicator_(std::move(communicator)),
        future_(tensors.make_future()) {
    tensors.complete(*future_);
  }

  bool isCompleted() override { return call_->done.query(); }
  bool isSuccess() const override { return !exception(); }

  std::exception_ptr exception() const override {
    const auto communicator = communicator_.lock();
    try {
      if (communicator) communicator->throw_if_failed();
      return nullptr;
    } catch (const GroupError&) {
      communicator->note_failure_reported();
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

GpuPlace current_place(c10::Device device) {
  return {device.index(), handle_of(current_stream(device))};
}

void GpuStreams::run(const GpuBatch& batch) {
  const c10::Stream stream = current_stream(batch.tensors.device());
  batch.circuit.run(batch.jobs, handle_of(stream));
  batch.tensors.finish();
  if (!batch.circuit.is_transfer()) {
    const std::scoped_lock lock(mutex_);
    latest_ = stream;
  }
  release_finished(stream);
}

c10::intrusive_ptr<c10d::Work> GpuStreams::submit(const GpuBatch& batch, const Group& group,
                                                  int rank, c10d::OpType type) {
  if (!batch.circuit.launches_at_once()) return defer(batch, group, rank, type);
  const c10::Stream side = side_stream(batch);
  c10::Event inputs_ready(side.device_type());
  inputs_ready.record(current_stream(side.device()));
  inputs_ready.block(side);

  const c10::StreamGuard on_side(side);
  run(batch);
  const auto call = std::make_shared<InFlight>(batch.tensors);
  call->done.record(side);
  call->capture = capture_of(side);
  {
    const std::scoped_lock lock(mutex_);
    in_flight_[&batch.circuit].push_back(call);
  }
  return c10::make_intrusive<GpuWork>(rank, type, call, group.communicator(), batch.tensors);
}

// Calls that nobody waits for, as DDP's, let go of their tensors at a later call.
void GpuStreams::release_finished(const c10::Stream& current) {
  std::vector<std::optional<CallTensors>> released;
  const std::scoped_lock lock(mutex_);
  if (in_flight_.empty() || capture_of(current) != 0) return;
  const cuda::RelaxedScope relaxed;
  for (auto& [circuit, calls] : in_flight_) {
    while (!calls.empty()) {
      InFlight& oldest = *calls.front();
      if (oldest.is_held && oldest.capture == 0 && !oldest.done.query()) break;
      released.push_back(oldest.take_tensors());
      calls.pop_front();
    }
  }
  std::erase_if(in_flight_, [](const auto& entry) { return entry.second.empty(); });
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
