// One rank's part in a group. This is all of the core that the torch binding sees.
//
// A call has two steps. `prepare` checks it and sends nothing, so a UsageError leaves the group
// usable. Whatever goes wrong after that fails the group, on every rank, with a GroupError.
#pragma once

#include "comm/cpu_path.h"
#include "comm/gpu_path.h"
#include "comm/rendezvous.h"
#include "host/mailbox.h"

namespace meshccl {

struct GroupOptions {
  int rank = 0;
  int ranks = 1;
  Milliseconds timeout{};  // for start-up
  Settings settings{};
  std::function<void()> check_interrupt = [] {};  // throws an Interrupt to end a wait
};

class Communicator {
 public:
  // Collective.
  Communicator(Store& store, const GroupOptions& options);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Gives pending collectives and sends a few seconds, and then fails them.
  ~Communicator();

  // CPU memory.
  Job prepare(Call call, const Spec* forced) { return selector_.prepare(std::move(call), forced); }
  void run(std::span<Job> jobs);
  void submit(std::vector<Job> jobs, CpuPath::OnDone on_done);
  void post(Transfer transfer);

  // GPU memory.
  Job prepare_on_gpu(Call call, const Spec* forced, int ordinal);
  void launch(std::span<Job> jobs, int ordinal, void* stream);

  // Throws the group's first cause, which may be a kernel's that has just come to light.
  void throw_if_failed();

  void abort();

  // Waits until the pending collectives have ended, one way or the other.
  void drain();

  const History& history() const { return history_; }

 private:
  Communicator(Directory directory, const GroupOptions& options);
  bool has_collectives_pending() { return !cpu_.is_idle() || !gpu_.is_idle(); }

  std::function<void()> check_interrupt_;

  // The switchboard's thread uses the members before it, and those after it use the switchboard.
  History history_;
  Selector selector_;
  GpuPath gpu_;
  Switchboard switchboard_;
  CpuPath cpu_;
  std::once_flag mailbox_made_;
  std::unique_ptr<Mailbox> mailbox_;
};

}  // namespace meshccl
