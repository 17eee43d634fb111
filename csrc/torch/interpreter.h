// What the backend needs of the Python interpreter.
#pragma once

#include <functional>
#include <memory>

#include "schedule/spec.h"

namespace meshccl {

// On the main thread, runs Python's signal handlers; throws an Interrupt if one raises.
void check_interrupt();

// Runs something that waits for other threads, letting go of the GIL if this thread holds it.
void without_gil(const std::function<void()>& action);

// The spec of the innermost `meshccl.algorithm` block, or null. It lives in torch's thread-local
// state, which autograd hands to its threads. Setting it needs the GIL; reading it does not.
const Spec* forced_algorithm();
void set_forced_algorithm(std::shared_ptr<const Spec> spec);

}  // namespace meshccl
