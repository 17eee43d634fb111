// What the backend needs of the Python interpreter.
#pragma once

#include <c10/core/SafePyObject.h>

#include <functional>
#include <memory>

#include "schedule/spec.h"

namespace meshccl {

// On the main thread, after Ctrl-C, runs Python's signal handlers, and throws an Interrupt if one
// raises. Other signals are left until the call returns, since their handlers often use the group.
void check_interrupt();

// Whether this thread is in a handler that check_interrupt runs, in the middle of a call.
bool is_handling_interrupt();

// Python runs handlers on its main thread alone, and not while that waits for a future. So a
// handler of ours, which the first of these puts in front of Python's, counts each Ctrl-C for other
// threads. The first leaves out one that the main thread, if that is the caller, has yet to handle.
uint64_t count_interrupts_from_now();
uint64_t interrupts_so_far();

// Whether Ctrl-C is known to raise, which it is under Python's own handler. Takes the GIL.
bool interrupt_raises();

// The next error that leaves torch on the main thread gives way to the pending KeyboardInterrupt.
void prefer_interrupt_to_next_error();
void register_interrupt_translator();

// Runs something that waits for other threads, letting go of the GIL if this thread holds it.
void without_gil(const std::function<void()>& action);

// The spec of the innermost `meshccl.algorithm` block, or null. It lives in torch's thread-local
// state, which autograd hands to its threads. Setting it needs the GIL; reading it does not.
const Spec* forced_algorithm();
void set_forced_algorithm(std::shared_ptr<const Spec> spec);

// Takes the present spec along to the thread that runs a future's callbacks.
class CarriedAlgorithm {
 public:
  CarriedAlgorithm();
  void run_under(const std::function<void()>& action) const;

 private:
  std::shared_ptr<c10::SafePyObject> forced_;
};

}  // namespace meshccl
