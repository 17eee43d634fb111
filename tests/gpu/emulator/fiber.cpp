// Switches use the compiler's own jumps: swapcontext makes a system call each time, and the
// sanitizers take over the C library's longjmp.
#include "fiber.h"

#include <sys/mman.h>

#include <utility>

#include "crash.h"
#include "pages.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = size_t{256} * 1024;  // a sanitizer writes its reports on it

thread_local Fiber* starting = nullptr;

// It may not share a function with __builtin_setjmp.
[[noreturn, gnu::noinline]] void jump_to(void** registers) {
  __builtin_longjmp(registers, 1);
}

}  // namespace

Fiber::Fiber(void (*main)())
    : main_(main),
      stack_(map_pages(kStackBytes, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK)),
      own_view_(stack_, kStackBytes) {
  if (stack_ == nullptr) crash("the machine has no room for a thread's stack");
  getcontext(&first_context_);
  first_context_.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&first_context_, start, 0);
}

Fiber::~Fiber() {
  unmap_pages(stack_, kStackBytes);
}

void Fiber::start() {
  starting->own_view_.arrive();
  starting->main_();
}

void Fiber::enter() {
  if (std::exchange(has_started_, true)) jump_to(own_registers_.data());
  starting = this;
  setcontext(&first_context_);
  crash("a fiber did not start");
}

void Fiber::resume() {
  if (__builtin_setjmp(thread_registers_.data()) == 0) {
    thread_view_.leave_for(own_view_);
    enter();
  }
  thread_view_.arrive();
}

void Fiber::suspend() {
  if (__builtin_setjmp(own_registers_.data()) == 0) {
    own_view_.leave_for(thread_view_);
    jump_to(thread_registers_.data());
  }
  own_view_.arrive();
}

}  // namespace emulator
