#include "cuda/executor.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"
#include "cuda/program.h"

namespace meshccl::cuda {
namespace {

using device::Protocol;

// Starting points from hand-written kernels on an H200; neither has been tuned for these.
constexpr size_t kLargestSmallMessage = 16 * kKiB;
constexpr size_t kLeastBytesPerTrack = 4 * kKiB;

device::Poison poison_for(const Call& call) {
  if (!call.is_floating) return device::Poison::nothing;
  return reduces(call.collective) ? device::Poison::all_blocks : device::Poison::received_blocks;
}

}  // namespace

Executor::Executor(int ordinal, const Members& members)
    : gpu_(Gpu::get(ordinal)), arenas_(gpu_, members) {
  arenas_.describe(launch_);
  const ContextScope scope(gpu_.context());
  driver().create_event(&last_launch_, kEventDisableTiming);
}

Executor::~Executor() {
  attempt_in(gpu_.context(), [&] {
    driver().synchronize_context.attempt();
    driver().destroy_event.attempt(last_launch_);
  });
}

bool Executor::is_idle() const {
  return last_capture_ != 0 || driver().query_event.attempt(last_launch_) != kNotReady;
}

void Executor::launch(const Job& job, Stream stream) {
  const Call& call = job.call;
  const Plan& plan = *job.plan;
  const device::Geometry& geometry = launch_.geometry;

  const std::pair key{&plan, call.reduction.divisor != 1};
  if (!programs_.contains(key)) programs_.emplace(key, pack_program(plan, key.second));
  launch_.program = programs_.at(key);

  bind(plan, call.input, call.output, blocks_);
  launch_.block_count = blocks_.size();
  std::ranges::transform(blocks_, launch_.blocks, [](const BoundBlock& block) -> device::Block {
    return {reinterpret_cast<const u8*>(block.input), reinterpret_cast<u8*>(block.output),
            block.bytes};
  });

  const size_t largest = largest_bytes(blocks_);
  const size_t widest = largest * plan.width;
  const bool is_small = sizes_are_shared(call.collective) && widest <= kLargestSmallMessage;
  const size_t wanted_passes =
      std::max(plan.lanes.size(), std::min<size_t>(widest / kLeastBytesPerTrack, geometry.tracks));
  const size_t message_bytes = is_small ? device::kSmallMessageBytes : geometry.bulk_message_bytes;
  const Slicing slicing = slice(plan, largest, message_bytes, wanted_passes);
  launch_.slice_bytes = slicing.slice_bytes;
  launch_.passes = slicing.passes;

  // Without the call's number, which a graph would freeze.
  launch_.signature = static_cast<u32>(job.signature.digest);
  launch_.timeout_ns = std::chrono::nanoseconds(call.timeout).count();
  launch_.reduction = call.reduction;
  launch_.poison = poison_for(call);

  const ContextScope scope(gpu_.context());
  follow_last_launch(stream);
  gpu_.launch(is_small ? Protocol::small : Protocol::bulk, launch_,
              std::min<size_t>(slicing.passes, geometry.tracks), stream);
  driver().record_event(last_launch_, stream);
}

// Calls share the arenas, so they must not overlap. But waiting for an event from the other side
// of a graph capture's border would ruin the capture.
void Executor::follow_last_launch(Stream stream) {
  const uint64_t capture = capture_id(gpu_.ordinal(), stream);
  if (last_stream_ && last_stream_ != stream && capture == last_capture_) {
    driver().wait_event(stream, last_launch_, 0);
  }
  last_stream_ = stream;
  last_capture_ = capture;
}

std::optional<std::string> Executor::fault() const {
  const std::optional<device::Fault> fault = arenas_.fault();
  if (!fault) return std::nullopt;
  const int culprit = fault->culprit;
  const std::string kernel = concat("a CUDA collective on rank ", int{fault->reporter});
  switch (fault->kind) {
    case device::FaultKind::mismatch:
      return concat(kernel, " met a different call from rank ", culprit,
                    "; every rank must make the same calls in the same order");
    case device::FaultKind::timeout:
      return concat(kernel, " timed out waiting for rank ", culprit,
                    "; check that it is alive and makes the same calls, or raise the timeout");
    default:
      return concat(kernel, " was aborted while it waited for rank ", culprit);
  }
}

}  // namespace meshccl::cuda
