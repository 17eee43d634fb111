// File descriptors that close themselves.
#pragma once

#include <string_view>
#include <utility>

namespace meshccl {

// Throws a GroupError that says what could not be done, why (errno) and what to try.
[[noreturn]] void throw_system_error(std::string_view action);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  // Takes the result of a system call, and throws if it failed.
  static Descriptor checked(int number, std::string_view action);

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// Wakes a thread that is in poll().
class Doorbell {
 public:
  Doorbell();

  void ring() const;
  void silence() const;
  void await() const;  // and silence it
  int descriptor() const { return event_.get(); }

 private:
  Descriptor event_;
};

}  // namespace meshccl
