#include "cuda/nccl_guard.h"

namespace meshccl::cuda {
namespace {

void leave(const Site& site, std::span<const Job> jobs, Stream stream) {
  device::NcclExit exit{};
  exit.status = site.status.on_device();
  exit.rank = site.members.rank();
  const auto add = [&](Region output) {
    if (output.bytes == 0) return;
    if (exit.count == device::NcclExit::kMaxOutputs) {
      site.gpu.kernels().exit_nccl(exit, stream);
      exit.count = 0;
    }
    exit.outputs[exit.count++] = {reinterpret_cast<u8*>(output.data), output.bytes};
  };
  for (const Job& job : jobs) {
    const Call& call = job.call;
    const bool only_sends =
        call.collective == Collective::broadcast && call.root == site.members.rank();
    if (!call.is_floating || only_sends) continue;
    add(call.output.whole);
    std::ranges::for_each(call.output.parts, add);
  }
  site.gpu.kernels().exit_nccl(exit, stream);
}

}  // namespace

void guard_nccl(const Site& site, std::span<const Job> jobs, Stream stream,
                const std::function<void()>& enqueue) {
  const u64 timeout_ns = std::chrono::nanoseconds(jobs[0].call.timeout).count();
  site.gpu.kernels().enter_nccl({site.status.on_device(), jobs[0].signature.number, timeout_ns},
                                stream);
  enqueue();
  leave(site, jobs, stream);
}

}  // namespace meshccl::cuda
