#include "nccl/group.h"

#include <algorithm>
#include <set>

#include "crash.h"
#include "nccl/failure.h"
#include "nccl/kernel.h"
#include "streams.h"

namespace emulator::nccl {
namespace {

// A channel's first use waits on the host for the call at its other end.
void connect(const std::vector<Call>& calls) {
  for (const Call& call : calls) {
    for (const Message& message : call.messages()) {
      (message.is_outgoing ? message.channel->has_sender : message.channel->has_receiver) = true;
    }
  }
  for (const Call& call : calls) {
    for (const Message& message : call.messages()) {
      const Channel& channel = *message.channel;
      call.communicator->block_host_until(
          [&] { return channel.has_sender && channel.has_receiver; });
    }
  }
}

void order(Stream earlier, Stream later) {
  const std::unique_ptr<CUevent_st, void (*)(Event)> event(create_event(), destroy_event);
  record_event(event.get(), earlier);
  wait_for_event(later, event.get());
}

Task prepare(const std::vector<Call>& calls, bool is_replay) {
  std::set<Communicator*> communicators;
  std::vector<Communicator::Turn> turns;
  for (const Call& call : calls) {
    if (is_replay && call.communicator->is_closed()) {
      crash("a graph uses an NCCL communicator that was destroyed or aborted");
    }
    if (communicators.insert(call.communicator.get()).second) {
      turns.push_back(call.communicator->take_turn());
    }
  }
  return [calls, turns] {
    for (const Communicator::Turn& turn : turns) turn.start->await();
    run_group(calls, std::ranges::any_of(turns, &Communicator::Turn::stalls));
    for (const Communicator::Turn& turn : turns) turn.end->reach();
  };
}

}  // namespace

// The group runs on its first stream, and the others wait for it as it does for them.
void launch_group(const std::vector<Call>& calls) {
  if (calls.empty()) return;
  Stream first = calls.front().stream;
  const uint64_t capture = capture_info(first).id;
  std::set<Stream> others;
  for (const Call& call : calls) {
    check_usage(capture_info(call.stream).id == capture, "a group's streams differ in capture");
    if (call.stream != first) others.insert(call.stream);
  }

  connect(calls);
  for (Stream other : others) order(other, first);
  submit_work(first, [calls, capture] { return prepare(calls, capture != 0); });
  for (Stream other : others) order(first, other);
}

}  // namespace emulator::nccl
