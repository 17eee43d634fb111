#include "comm/gpu_path.h"

#include "comm/failing.h"
#include "host/executor.h"

namespace meshccl {
namespace {

// The ranks talk over channels that their CPU calls do not use, and need the store no longer.
std::unique_ptr<cuda::Executor> set_up(int ordinal, Milliseconds timeout, Switchboard& switchboard,
                                       Selector& cpu_selector) {
  HostExecutor host(switchboard, Service::gpu_setup, cpu_selector.topology());
  const auto all_gather = [&](const void* own, void* all, size_t bytes_each) {
    const Call call{
        .collective = Collective::all_gather,
        .input = {{static_cast<std::byte*>(const_cast<void*>(own)), bytes_each}},
        .output = {{static_cast<std::byte*>(all), bytes_each * switchboard.ranks()}},
        .timeout = timeout,
    };
    host.run(cpu_selector.prepare(call, nullptr), Patience{});
  };
  return std::make_unique<cuda::Executor>(
      ordinal, cuda::Members{switchboard.rank(), switchboard.ranks(), all_gather,
                             switchboard.departure_check()});
}

}  // namespace

GpuPath::GpuPath(int rank, int ranks, bool is_one_host, const Settings& settings)
    : is_one_host_(is_one_host),
      selector_(Device::cuda, typical_topology(Device::cuda, std::vector<int>(ranks)), rank,
                settings) {}

Job GpuPath::prepare(Call call, const Spec* forced, int ordinal) {
  require(is_one_host_ && selector_.topology().ranks() <= device::kMaxRanks,
          "CUDA tensors need a group of at most ", device::kMaxRanks,
          " ranks on one host; for this group use the backend \"cpu:meshccl,cuda:nccl\"");
  require(cuda::has_kernel_file(),
          "meshccl's CUDA kernels are not built, because nvcc was not found; put it on PATH or "
          "run `pip install 'cuda-toolkit[nvcc]'`, and start the job again");
  const int in_use = ordinal_;
  require(in_use < 0 || in_use == ordinal, name_of(call.collective), ": the tensor is on GPU ",
          ordinal, ", but this rank uses the group with GPU ", in_use,
          "; move the tensor, or make another group");
  return selector_.prepare(std::move(call), forced);
}

void GpuPath::launch(std::span<Job> jobs, int ordinal, cuda::Stream stream,
                     Switchboard& switchboard, History& history, Selector& cpu_selector) {
  const std::scoped_lock lock(launching_);
  require(executor_ || cuda::capture_id(ordinal, stream) == 0,
          "a group's first CUDA call sets it up, and so cannot be captured into a graph; make a "
          "warm-up call before the capture");
  history.admit(jobs);
  for (const Job& job : jobs) {
    or_fail_group(switchboard, job.signature, [&] {
      if (!executor_) {
        auto executor = set_up(ordinal, job.call.timeout, switchboard, cpu_selector);
        const std::scoped_lock replacing(replacing_);
        executor_ = std::move(executor);
        ordinal_ = ordinal;
      }
      switchboard.throw_if_failed();
      executor_->launch(job, stream);
    });
  }
}

bool GpuPath::is_idle() {
  const std::scoped_lock lock(launching_);
  return !executor_ || executor_->is_idle();
}

void GpuPath::close() {
  std::unique_ptr<cuda::Executor> executor;  // destroyed after the locks are released
  const std::scoped_lock locks(launching_, replacing_);
  executor.swap(executor_);
}

std::optional<std::string> GpuPath::fault() {
  if (ordinal_ < 0) return std::nullopt;  // spares CPU calls the lock
  const std::scoped_lock lock(replacing_);
  return executor_ ? executor_->fault() : std::nullopt;
}

void GpuPath::abort() {
  const std::scoped_lock lock(replacing_);
  if (executor_) executor_->abort();
}

}  // namespace meshccl
