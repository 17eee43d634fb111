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
