#include "comm/gpu_path.h"

#include "cuda/nccl_collectives.h"

namespace meshccl {
namespace {

// The sender is the root.
const Plan& transfer_plan(Direction direction) {
  const auto plan_of = [](int rank) {
    const Problem problem{Collective::broadcast, 2};
    return make_plan(build_schedule(Spec("direct"), problem, plain_topology(2), rank), problem);
  };
  static const auto* const plans = new std::array{plan_of(0), plan_of(1)};  // outlive every group
  return (*plans)[direction == Direction::send ? 0 : 1];
}

void check_can_capture(std::string_view call, const GpuCircuit* circuit) {
  const cuda::Engine* engine = circuit != nullptr ? circuit->engine() : nullptr;
  require(engine == nullptr || !host_waits(engine->path()), call,
          ": cannot be captured into a CUDA graph, because on the path '",
          engine != nullptr ? name_of(engine->path()) : "",
          "' the host waits for the other ranks; make the call outside the capture");
  require(engine != nullptr && circuit->launches_at_once(), call,
          ": the first CUDA call among these ranks sets them up, and so cannot be captured into a "
          "graph; make a warm-up call, and wait for it, before the capture");
}

}  // namespace

GpuPath::GpuPath(Switchboard& switchboard, History& history, const Seating& seating,
                 const Settings& settings, const GpuOptions& options)
    : switchboard_(switchboard),
      history_(history),
      seating_(seating),
      settings_(settings),
      options_(options),
      audit_(switchboard) {}

GpuCircuit& GpuPath::prepare(std::span<Job> jobs, const Spec* forced, GpuPlace place) {
  const Collective collective = jobs[0].call.collective;
  const bool is_captured = place.is_captured();
  const std::scoped_lock lock(preparing_);
  check_ordinal(name_of(collective), place.ordinal);
  if (is_captured) check_can_capture(name_of(collective), find(std::nullopt));
  // A spec that does not fit must raise before set-up sends anything.
  if (!selector_ && forced != nullptr && implements(*forced, collective)) {
    fit(*forced, collective, plain_topology(switchboard_.ranks()));
  }

  GpuCircuit& circuit = open(std::nullopt, place.ordinal);
  cuda::Engine& engine = circuit.set_up(jobs[0]);
  if (!selector_)
    selector_ = std::make_unique<Selector>(Device::cuda, topology_for(engine), switchboard_.rank(),
                                           settings_);
  choose(jobs, forced, engine);

  if (jobs[0].plan == nullptr && !engine.nccl().is_connected()) {
    require(
        !is_captured, name_of(collective),
        ": this call is the first to need NCCL, which cannot be "
        "started in a graph's capture; make a warm-up call of the same size before the capture");
    // So that a rank whose call needs no NCCL is found out, not waited for.
    Signature upcoming = jobs[0].signature;
    upcoming.number = history_.next_number(Device::cuda);
    audit_.note(upcoming);
    or_fail_group(switchboard_, upcoming, [&] { engine.connect_nccl(start_up_for(jobs[0])); });
    choose(jobs, forced, engine);
  }
  if (is_captured) audit_.stop();
  return circuit;
}

void GpuPath::connect(int ordinal, Milliseconds timeout) {
  const std::scoped_lock lock(preparing_);
  check_ordinal("start-up", ordinal);
  open(std::nullopt, ordinal).set_up({.call = {.timeout = timeout}});
}

// Coalesced calls get one algorithm, so that they can share a launch.
void GpuPath::choose(std::span<Job> jobs, const Spec* forced, const cuda::Engine& engine) {
  Selector::Terms terms{.bytes = 0, .limits = {.nccl_refusal = engine.nccl_obstacle()}};
  bool& has_splits = terms.limits.has_splits;
  std::string_view& nccl_refusal = terms.limits.nccl_refusal;
  for (const Job& job : jobs) {
    terms.bytes += vector_bytes(job.call, switchboard_.ranks());
    has_splits = has_splits || job.call.has_splits;
    if (nccl_refusal.empty()) nccl_refusal = cuda::nccl_refusal(job.call);
  }
  for (Job& job : jobs) {
    selector_->prepare(job, forced, terms);
    job.workspace.bytes = job.plan == nullptr ? cuda::nccl_workspace_bytes(job.call) : 0;
  }
}

Topology GpuPath::topology_for(const cuda::Engine& engine) const {
  if (engine.path() == cuda::Path::staged) {
    return seating_.cpu_topology(sequence(0, switchboard_.ranks()));
  }
  std::vector<Seat> seats = engine.seats();
  for (int rank = 0; rank < count_of(seats); ++rank) seats[rank].host = seating_.host_of_rank[rank];
  return {std::move(seats), engine.fabric(), seating_.whereabouts.network()};
}

GpuCircuit& GpuPath::prepare_transfer(Job& job, int peer, Direction direction, GpuPlace place) {
  const bool sends = direction == Direction::send;
  const std::string_view call = sends ? "send" : "recv";
  const CircuitKey key = std::pair{peer, direction};
  check_ordinal(call, place.ordinal);
  if (place.is_captured()) check_can_capture(call, find(key));

  const int rank = switchboard_.rank();
  job.call.collective = Collective::broadcast;
  job.plan = &transfer_plan(direction);
  job.signature = sign_transfer(job.call.output.bytes(), sends ? rank : peer, sends ? peer : rank);
  return open(key, place.ordinal);
}

void GpuPath::check_ordinal(std::string_view call, int ordinal) const {
  const int in_use = gpu_ != nullptr ? gpu_.load()->ordinal() : ordinal;
  require(in_use == ordinal, call, ": the tensor is on GPU ", ordinal,
          ", but this rank uses the group with GPU ", in_use,
          "; move the tensor, or make another group");
}

GpuCircuit* GpuPath::find(const CircuitKey& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = circuits_.find(key);
  return found != circuits_.end() ? found->second.get() : nullptr;
}

GpuCircuit& GpuPath::open(const CircuitKey& key, int ordinal) {
  if (GpuCircuit* known = find(key)) return *known;
  std::unique_ptr<GpuCircuit> circuit;
  or_fail_group(switchboard_, {.device = Device::cuda}, [&] {
    gpu_ = &cuda::Gpu::get(ordinal);
    circuit = std::make_unique<GpuCircuit>(switchboard_, *gpu_, seating_, options_for(key));
  });
  const std::scoped_lock lock(mutex_);
  if (!watch_) {
    watch_ = std::make_unique<GpuWatch>(
        switchboard_, audit_, [this] { return circuits_set_up(); }, settings_.has_watchdog,
        is_failure_reported_);
  }
  return *circuits_.try_emplace(key, std::move(circuit)).first->second;
}

GpuCircuit::Options GpuPath::options_for(const CircuitKey& key) {
  const int rank = switchboard_.rank();
  GpuCircuit::Options options{
      .party = Party::of_all(Service::gpu_collectives, rank, switchboard_.ranks()),
      .engine = {settings_.cuda_path, options_.max_blocks, key.has_value(), switchboard_.ranks()},
      .is_high_priority = options_.is_high_priority};
  if (!key) {
    const cuda::GpuFacts& facts = gpu_.load()->facts();
    options.engine.seat = seating_.whereabouts.on_gpu(facts.bus_id.data());
    options.engine.seat.hardware = mix(facts.architecture, facts.multiprocessors);
    options.engine.seat.is_on_nvswitch |= facts.has_multicast;
    options.admit = [this](std::span<Job> jobs) {
      history_.admit(jobs);
      for (const Job& job : jobs) audit_.note(job.signature);
    };
    return options;
  }
  const auto [peer, direction] = *key;
  const bool sends = direction == Direction::send;
  options.party = {
      Service::gpu_transfers, {sends ? rank : peer, sends ? peer : rank}, sends ? 0 : 1};
  if (peer == rank) options.engine.forced_path = cuda::Path::staged;  // which takes no GPU memory
  return options;
}

std::vector<GpuCircuit*> GpuPath::circuits() const {
  const std::scoped_lock lock(mutex_);
  std::vector<GpuCircuit*> all;
  all.reserve(circuits_.size());
  for (const auto& [key, circuit] : circuits_) all.push_back(circuit.get());
  return all;
}

std::vector<GpuCircuit*> GpuPath::circuits_set_up() const {
  std::vector<GpuCircuit*> all = circuits();
  std::erase_if(all, [](const GpuCircuit* circuit) { return circuit->engine() == nullptr; });
  return all;
}

bool GpuPath::has_submitted_collectives() const {
  const GpuCircuit* circuit = find(std::nullopt);
  return circuit != nullptr && circuit->has_submitted();
}

bool GpuPath::has_pending(Calls calls) const {
  return std::ranges::any_of(circuits(), [&](GpuCircuit* circuit) {
    const bool counts = calls == Calls::all || !circuit->is_transfer() || circuit->is_send();
    return counts && !circuit->is_idle();
  });
}

void GpuPath::close() {
  if (gpu_ == nullptr) return;
  for (GpuCircuit* circuit : circuits()) circuit->close();
  // A graph may be replaying one of our kernels. The watch stays, to end it if need be.
  cuda::attempt_in(gpu_.load()->context(), [] { cuda::driver().synchronize_context.attempt(); });
  watch_.reset();

  decltype(circuits_) closed;  // destroyed after the lock is released
  const std::scoped_lock lock(mutex_);
  closed.swap(circuits_);
}

Selector* GpuPath::selector() {
  const std::scoped_lock lock(preparing_);
  return selector_.get();
}

std::optional<cuda::Path> GpuPath::path() const {
  const GpuCircuit* circuit = find(std::nullopt);
  if (circuit == nullptr || circuit->engine() == nullptr) return std::nullopt;
  return circuit->engine()->path();
}

void GpuPath::spread_fault() {
  if (gpu_ == nullptr) return;  // spares CPU calls the lock
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find_if(circuits_, [](const auto& entry) { return entry.second->has_fault(); });
  if (found == circuits_.end()) return;
  GpuCircuit& circuit = *found->second;
  lock.unlock();
  circuit.spread_fault();
}

std::optional<std::string> GpuPath::answer_roll_call(uint64_t call_number) const {
  if (!audit_.lacks(call_number)) return std::nullopt;
  return concat("CUDA call #", call_number, " timed out waiting for rank ", audit_.neighbour(),
                ", which has not made it; check that it is alive and makes the same calls, or "
                "raise the timeout");
}

void GpuPath::abort() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, circuit] : circuits_) {
    if (cuda::Engine* engine = circuit->engine()) engine->status().abort();
  }
}

}  // namespace meshccl
