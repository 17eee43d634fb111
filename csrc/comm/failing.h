#pragma once

#include "base/error.h"
#include "call/call.h"
#include "host/switchboard.h"

namespace meshccl {

// Runs `action`. If it throws, the group fails, and the error is the group's first cause; but an
// interrupt stays what it is.
template <class Action>
void or_fail_group(Switchboard& switchboard, const Signature& call, Action action) {
  const auto cause = [&](std::string_view what) {
    return concat(call.title(), " on rank ", switchboard.rank(), ": ", what);
  };
  try {
    action();
  } catch (const Interrupt&) {
    switchboard.fail(cause("interrupted"));
    throw;
  } catch (const std::exception& error) {
    std::rethrow_exception(switchboard.failed_by(cause(describe_error(error))));
  }
}

}  // namespace meshccl
