#include "sanitizers.h"

#include <utility>

// Weak, so they are null unless the process has that sanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
[[gnu::weak]] void AnnotateIgnoreSyncBegin(const char* file, int line);
[[gnu::weak]] void AnnotateIgnoreSyncEnd(const char* file, int line);
[[gnu::weak]] void AnnotateIgnoreWritesBegin(const char* file, int line);  // and reads
[[gnu::weak]] void AnnotateIgnoreWritesEnd(const char* file, int line);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);

[[gnu::weak]] void __asan_poison_memory_region(const volatile void* memory, size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* memory, size_t bytes);
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom,
                                                  size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** previous_bottom,
                                                   size_t* previous_bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace emulator {
namespace {

constexpr unsigned kSwitchWithoutOrdering = 1;  // __tsan_switch_to_fiber_no_sync

bool has_address_sanitizer() {
  return __asan_poison_memory_region != nullptr;
}

// Returns how it was before.
bool set_observed(bool is_wanted) {
  if (!has_thread_sanitizer()) return true;
  thread_local bool is_observed = true;
  if (is_wanted && !is_observed) {
    AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  } else if (!is_wanted && is_observed) {
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  }
  return std::exchange(is_observed, is_wanted);
}

}  // namespace

bool has_thread_sanitizer() {
  return __tsan_acquire != nullptr;
}

Observation::Observation(bool is_observed) : was_observed_(set_observed(is_observed)) {}

Observation::~Observation() {
  set_observed(was_observed_);
}

void happens_before(void* token) {
  if (!has_thread_sanitizer()) return;
  const Observation observed(true);
  __tsan_release(token);
}

void happens_after(void* token) {
  if (!has_thread_sanitizer()) return;
  const Observation observed(true);
  __tsan_acquire(token);
}

void poison(void* memory, size_t bytes) {
  if (has_address_sanitizer()) __asan_poison_memory_region(memory, bytes);
}

void unpoison(void* memory, size_t bytes) {
  if (has_address_sanitizer()) __asan_unpoison_memory_region(memory, bytes);
}

SanitizedStack::SanitizedStack() {
  if (has_thread_sanitizer()) fiber_ = __tsan_get_current_fiber();
}

SanitizedStack::SanitizedStack(void* bottom, size_t bytes)
    : bottom_(bottom), bytes_(bytes), owns_fiber_(has_thread_sanitizer()) {
  if (owns_fiber_) fiber_ = __tsan_create_fiber(0);
}

SanitizedStack::~SanitizedStack() {
  if (owns_fiber_) __tsan_destroy_fiber(fiber_);
}

void SanitizedStack::leave_for(SanitizedStack& next) {
  next.previous_ = this;
  if (has_thread_sanitizer()) __tsan_switch_to_fiber(next.fiber_, kSwitchWithoutOrdering);
  if (has_address_sanitizer()) {
    __sanitizer_start_switch_fiber(&fake_stack_, next.bottom_, next.bytes_);
  }
}

void SanitizedStack::arrive() {
  if (!has_address_sanitizer()) return;
  // This is also how the bounds of a thread's own stack become known.
  __sanitizer_finish_switch_fiber(fake_stack_, &previous_->bottom_, &previous_->bytes_);
}

}  // namespace emulator
