// A backend's life, and how its calls get to the core. collectives.cpp has the calls themselves.
#include "torch/backend.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/cpu_work.h"
#include "torch/errors.h"
#include "torch/interpreter.h"
#include "torch/store.h"

namespace meshccl {
namespace {

// Longer timeouts would overflow when counted in nanoseconds. To torch, 0 means none.
Milliseconds bounded(Milliseconds timeout) {
  constexpr Milliseconds kLongest = std::chrono::years(100);
  return timeout > kNoTimeout ? std::min(timeout, kLongest) : kLongest;
}

}  // namespace

Backend::Backend(StorePtr store, int rank, int ranks, Milliseconds timeout)
    : c10d::Backend(rank, ranks), timeout_(timeout) {
  TorchStore adapter(std::move(store));
  const GroupOptions options{rank, ranks, bounded(timeout), Settings::from_environment(),
                             check_interrupt};
  group_ = with_torch_errors([&] { return Group::join(adapter, options); });
}

Backend::~Backend() {
  group_->close();
}

std::shared_ptr<Communicator> Backend::communicator() const {
  std::shared_ptr<Communicator> communicator = group_->communicator();
  require(communicator != nullptr, "the meshccl group was destroyed; make a new one");
  return communicator;
}

Backend::WorkPtr Backend::start(Request& request, c10d::OpType type, Milliseconds timeout,
                                bool is_async) {
  const std::shared_ptr<Communicator> core = communicator();
  CallTensors& tensors = request.tensors();
  const c10::Device device = tensors.device();
  const Spec* forced = forced_algorithm();
  require(!request.calls().empty(), tensors.call(), ": the list of tensors is empty");
  require(!is_handling_interrupt(), tensors.call(),
          ": called from a SIGINT handler while another call waits; set a flag in the handler, and "
          "make the call afterwards");
  // In this mode torch registers every call's Work, and would use a null one.
  is_async = is_async || c10d::allow_inflight_collective_as_graph_input();

  c10::SmallVector<Job, 1> jobs;
  for (Call& call : request.calls()) {
    call.timeout = bounded(timeout == c10d::kUnsetTimeout ? timeout_.load() : timeout);
    jobs.push_back(device.is_cpu() ? core->prepare(std::move(call), forced)
                                   : core->prepare_on_gpu(std::move(call), forced, device.index()));
  }

  return with_torch_errors([&]() -> WorkPtr {
    if (!device.is_cpu()) {
      if (is_async) return streams_.submit(core, jobs, tensors, rank_, type);
      streams_.run(*core, jobs, tensors);
    } else if (is_async) {
      auto work = c10::make_intrusive<CpuWork>(rank_, type, std::move(tensors));
      core->submit({jobs.begin(), jobs.end()},
                   std::bind_front(work->on_done(group_->completions()), rank_));
      return work;
    } else {
      core->run(jobs);
      tensors.finish();
    }
    return nullptr;
  });
}

Backend::WorkPtr Backend::transfer(c10d::OpType type, const Tensors& list, int peer, int tag) {
  const bool sends = type == c10d::OpType::SEND;
  CallTensors tensors(sends ? "send" : "recv");
  require(list.size() == 1, tensors.call(), ": got ", list.size(), " tensors; pass one");
  require(type == c10d::OpType::RECVANYSOURCE || (peer >= 0 && peer < size_), tensors.call(),
          ": rank ", peer, " is not in the group; pass a rank from 0 to ", size_ - 1);
  require(list[0].is_cpu(), tensors.call(), ": the tensor is on ", list[0].device(),
          "; send and recv serve CPU tensors, so move it there, or use the backend "
          "\"cpu:meshccl,cuda:nccl\"");

  const Region data = sends ? tensors.read(list[0]) : tensors.write(list[0]);
  auto work = c10::make_intrusive<CpuWork>(rank_, type, std::move(tensors));
  with_torch_errors([&] {
    communicator()->post({sends ? Direction::send : Direction::receive, peer, tag, data,
                          bounded(timeout_), work->on_done(group_->completions())});
  });
  return work;
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<OwnOptions>(getBackendName(), timeout_.load());
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const StorePtr& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  const auto own = std::ranges::find(ranks, rank_);
  if (own == ranks.end()) return nullptr;
  if (store == last_split_store_.lock()) {
    if (auto child = last_split_.lock()) return child;
  }
  c10::intrusive_ptr<c10d::Backend> child;
  without_gil([&] {
    child = c10::make_intrusive<Backend>(store, own - ranks.begin(), ranks.size(),
                                         options ? options->timeout : timeout_.load());
  });
  last_split_store_ = store;
  last_split_ = child;
  return child;
}

void Backend::abort() {
  if (const auto core = group_->communicator()) without_gil([&] { core->abort(); });
}

void Backend::shutdown() {
  if (const auto core = group_->communicator(); core && !is_handling_interrupt()) {
    without_gil([&] { with_torch_errors([&] { core->drain(); }); });
  }
  group_->close();
}

}  // namespace meshccl
