// Numbers a group's calls, and remembers the recent ones.
#pragma once

#include <mutex>
#include <optional>

#include "call/call.h"
#include "host/greeting.h"

namespace meshccl {

class History {
 public:
  static constexpr size_t kLength = 1024;

  explicit History(int rank) : rank_(rank) { records_.reserve(kLength); }

  // Gives each job the next number on its device.
  void admit(std::span<Job> jobs);

  std::vector<Signature> recent() const;  // newest last
  uint64_t total() const;
  uint64_t next_number(Device device) const;

  // Says how they differ, if this rank made another call than the one a peer asks about.
  std::optional<std::string> compare(const Greeting& question) const;

 private:
  int rank_;
  mutable std::mutex mutex_;
  std::vector<Signature> records_;
  std::array<uint64_t, 2> calls_by_device_{};
  uint64_t total_ = 0;
};

}  // namespace meshccl
