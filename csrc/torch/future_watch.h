// Ends the waits on a group's futures that nothing else would. torch waits for a future on a plain
// condition variable, with no deadline and no look at Ctrl-C, so only failing the group ends it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "comm/communicator.h"
#include "torch/completions.h"

namespace meshccl {

class FutureWatch : public std::enable_shared_from_this<FutureWatch> {
 public:
  FutureWatch(std::weak_ptr<Communicator> communicator, std::shared_ptr<Completions> completions)
      : communicator_(std::move(communicator)), completions_(std::move(completions)) {}

  // A thread of the pool keeps watch for as long as one of these lives.
  using Ticket = std::shared_ptr<void>;
  Ticket ticket();

 private:
  void keep_watch();
  bool has_tickets();

  std::weak_ptr<Communicator> communicator_;
  std::shared_ptr<Completions> completions_;

  std::mutex mutex_;
  std::atomic<int> tickets_ = 0;
  bool is_watching_ = false;
};

}  // namespace meshccl
