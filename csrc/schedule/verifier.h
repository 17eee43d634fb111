// Proves the plans of all ranks correct without running them.
#pragma once

#include <span>
#include <stdexcept>
#include <string>

#include "schedule/plan.h"

namespace meshccl {

enum class Flaw : uint8_t {
  malformed,  // ranks differ in shape, or a plan breaks its own bounds
  unmatched,  // a message has no receiver, or not the blocks that its receiver expects
  deadlock,   // a rank would wait for a message, or for room, that does not come
  race,       // the result depends on the order of a round's steps
  undefined,  // a value is read that the rank does not hold
  input_changed,
  missing,       // an output lacks a contribution, or a barrier does not wait for a rank
  duplicated,    // an output holds a contribution twice
  misscaled,     // AVG or PREMUL_SUM would scale too often, or not at all
  order_differs  // two ranks would get different bits
};

class FlawedPlan : public std::logic_error {
 public:
  FlawedPlan(Flaw flaw, const std::string& message) : std::logic_error(message), flaw_(flaw) {}
  Flaw flaw() const { return flaw_; }

 private:
  Flaw flaw_;
};

// Runs plans[rank] for every rank on symbols, in place and out of place. Throws FlawedPlan.
void verify(std::span<const Plan> plans, bool premultiply = false);

}  // namespace meshccl
