// A group's CUDA calls: it chooses how each runs, and keeps the circuits that run them. Nothing
// touches the GPU before the first. They are ordered apart from the group's CPU calls, as with one
// Gloo and one NCCL backend.
#pragma once

#include "comm/gpu_watch.h"
#include "host/history.h"

namespace meshccl {

struct GpuOptions {
  bool is_high_priority = true;
  int max_blocks = 0;  // 0 is no cap
};

// Where a call was made.
struct GpuPlace {
  int ordinal;
  cuda::Stream stream;

  bool is_captured() const { return cuda::capture_id(ordinal, stream) != 0; }
};

class GpuPath {
 public:
  // The switchboard need not have been made yet.
  GpuPath(Switchboard& switchboard, History& history, const Seating& seating,
          const Settings& settings, const GpuOptions& options);
  GpuPath(const GpuPath&) = delete;
  GpuPath& operator=(const GpuPath&) = delete;
  ~GpuPath() { cuda::DeviceMemory::collect(); }

  // These complete jobs of which only the call is given, and throw a UsageError if they cannot
  // run there. The first collective, and the first for NCCL, wait for the other ranks.
  GpuCircuit& prepare(std::span<Job> jobs, const Spec* forced, GpuPlace place);
  GpuCircuit& prepare_transfer(Job& job, int peer, Direction direction, GpuPlace place);

  // Collective: sets the collectives' circuit up before the first.
  void connect(int ordinal, Milliseconds timeout);

  // Whether the progress thread has a collective.
  bool has_submitted_collectives() const;

  // Whether a call has yet to finish. Peers may depend on all but the receives.
  enum class Calls : uint8_t { all, all_but_receives };
  bool has_pending(Calls calls) const;

  // Before the switchboard goes, since peers take its absence to mean that their memory is
  // unmapped. All must be idle, or the group have failed.
  void close();

  // From any thread.
  Selector* selector();  // null before the first collective
  std::optional<cuda::Path> path() const;
  void spread_fault();
  std::optional<std::string> answer_roll_call(uint64_t call_number) const;
  void abort();
  void note_failure_reported() { is_failure_reported_ = true; }

 private:
  // Null for the collectives.
  using CircuitKey = std::optional<std::pair<int, Direction>>;

  GpuCircuit* find(const CircuitKey& key) const;
  GpuCircuit& open(const CircuitKey& key, int ordinal);
  GpuCircuit::Options options_for(const CircuitKey& key);
  std::vector<GpuCircuit*> circuits() const;
  std::vector<GpuCircuit*> circuits_set_up() const;
  void check_ordinal(std::string_view call, int ordinal) const;
  void choose(std::span<Job> jobs, const Spec* forced, const cuda::Engine& engine);
  Topology topology_for(const cuda::Engine& engine) const;

  Switchboard& switchboard_;
  History& history_;
  const Seating& seating_;
  const Settings& settings_;
  GpuOptions options_;
  Audit audit_;

  std::mutex preparing_;  // held while waiting for peers
  std::unique_ptr<Selector> selector_;

  mutable std::mutex mutex_;  // never held for long
  std::map<CircuitKey, std::unique_ptr<GpuCircuit>> circuits_;
  std::atomic<cuda::Gpu*> gpu_ = nullptr;
  std::atomic<bool> is_failure_reported_ = false;
  std::unique_ptr<GpuWatch> watch_;
};

}  // namespace meshccl
