#include "comm/gpu_circuit.h"

#include "base/log.h"

namespace meshccl {

Job start_up_for(const Job& occasion) {
  const Signature& call = occasion.signature;
  return {.call = {.timeout = occasion.call.timeout},
          .signature = {.device = Device::cuda, .sender = call.sender, .receiver = call.receiver}};
}

GpuCircuit::GpuCircuit(Switchboard& switchboard, cuda::Gpu& gpu, const Seating& seating,
                       const Options& options)
    : switchboard_(switchboard),
      gpu_(gpu),
      options_(options.engine),
      members_(switchboard, options.party, seating),
      side_stream_(gpu.borrow_stream(options.is_high_priority)),
      queue_(switchboard, options.admit) {}

cuda::Engine& GpuCircuit::set_up(const Job& occasion) {
  if (engine() != nullptr) return *engine();
  const Job start = start_up_for(occasion);
  or_fail_group(switchboard_, start.signature, [&] {
    const cuda::ContextScope scope(gpu_.context());
    const cuda::RelaxedScope relaxed;
    ready_engine_ = &engine_.emplace(gpu_, members_, options_, start);
    // A failure from here on finds the engine, and ends its kernels.
    switchboard_.throw_if_failed();
  });
  if (members_.rank() == 0) {
    log(LogLevel::info, start.signature.title(), ": ", members_.ranks(), " ranks take the path '",
        name_of(engine()->path()), "'");
  }
  return *engine();
}

std::future<void> GpuCircuit::begin_set_up(const Job& occasion) {
  const auto end = std::make_shared<std::promise<void>>();
  const auto on_done = [end](const std::exception_ptr& error) {
    if (error) return end->set_exception(error);
    end->set_value();
  };
  std::future<void> ended = end->get_future();
  defer({occasion}, [this](std::span<const Job> due) { set_up(due[0]); }, on_done);
  return ended;
}

bool GpuCircuit::launches_at_once() const {
  return engine() != nullptr && !host_waits(engine()->path()) && !has_submitted();
}

void GpuCircuit::run(std::span<Job> jobs, cuda::Stream stream) {
  queue_.run(jobs, [this, stream](std::span<const Job> due) { set_up(due[0]).run(due, stream); });
}

void GpuCircuit::submit(std::vector<Job> jobs, Hooks hooks) {
  const auto execute = [this, before = hooks.before,
                        after = hooks.after](std::span<const Job> due) {
    const cuda::RelaxedScope relaxed;
    before();
    cuda::Engine& engine = set_up(due[0]);
    try {
      or_fail_group(switchboard_, due[0].signature, [&] { engine.run(due, side_stream()); });
    } catch (const GroupError&) {
      await_side_stream();  // which may still use the tensors
      throw;
    }
    after();
    await_side_stream();
    if (!has_fault()) return;
    spread_fault();
    switchboard_.throw_if_failed();
  };
  defer(std::move(jobs), execute, std::move(hooks.on_done));
}

void GpuCircuit::defer(std::vector<Job> jobs, CallQueue::Execute execute,
                       CallQueue::OnDone on_done) {
  ++submitted_;
  queue_.submit(std::move(jobs), std::move(execute),
                [this, then = std::move(on_done)](std::exception_ptr error) {
                  --submitted_;
                  then(std::move(error));
                });
}

// Needs no check: what waits on the stream has a deadline, and ends when the group fails.
void GpuCircuit::await_side_stream() {
  const cuda::ContextScope scope(gpu_.context());
  cuda::Marker end(gpu_.context());
  end.place(side_stream());
  end.await([] {});
}

void GpuCircuit::spread_fault() {
  if (!has_fault() || switchboard_.has_failed()) return;
  const device::Status status = engine()->status().snapshot();
  const auto fault = device::Fault::from_word(status.fault);
  if (fault.kind == device::FaultKind::timeout && status.waiting_call != 0) {
    switchboard_.call_roll(status.waiting_call);
  }
  // A peer's kernel was aborted for a cause, which is on its way here.
  if (fault.kind == device::FaultKind::aborted) switchboard_.await_news();
  switchboard_.fail(
      cuda::describe(fault, is_transfer() ? "a CUDA send or recv" : "a CUDA collective", members_));
}

bool GpuCircuit::is_idle() {
  return queue_.is_idle() && (engine() == nullptr || engine()->is_idle());
}

}  // namespace meshccl
