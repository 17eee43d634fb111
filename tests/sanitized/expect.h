#pragma once

#include <cstdlib>
#include <iostream>

#include "base/error.h"

namespace meshccl {

// Ends the process, from any thread, since other ranks may be waiting for this one.
template <class... Parts>
void expect(bool holds, const Parts&... complaint) {
  if (holds) return;
  std::cerr << concat("FAILED: ", complaint..., "\n");
  std::quick_exit(1);
}

inline bool mentions(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// The message of the GroupError that `action` throws; empty if there is none.
template <class Action>
std::string failure_of(Action action) {
  try {
    action();
    return "";
  } catch (const GroupError& error) {
    return error.what();
  }
}

inline std::string message_of(const std::exception_ptr& error) {
  return error ? failure_of([&] { std::rethrow_exception(error); }) : "";
}

}  // namespace meshccl
