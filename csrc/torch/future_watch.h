// Ends the waits on a group's futures that nothing else would. torch waits for a future on a plain
// condition variable, with no deadline and no look at Ctrl-C, so only failing the group ends it.
#pragma once

#include <memory>
#include <mutex>
#include <set>

#include "comm/communicator.h"
#include "torch/completions.h"

namespace meshccl {

class FutureWatch : public std::enable_shared_from_this<FutureWatch> {
 public:
  FutureWatch(std::weak_ptr<Communicator> communicator, std::shared_ptr<Completions> completions)
      : communicator_(std::move(communicator)), completions_(std::move(completions)) {}

  // A thread of the pool keeps watch for as long as one of these lives. Making one may take the
  // GIL.
  using Ticket = std::shared_ptr<void>;
  Ticket ticket();

 private:
  void keep_watch();
  bool has_tickets();
  bool has_interrupted_ticket();

  std::weak_ptr<Communicator> communicator_;
  std::shared_ptr<Completions> completions_;

  std::mutex mutex_;
  std::multiset<uint64_t> interrupts_before_;  // of each ticket
  bool is_watching_ = false;
};

}  // namespace meshccl
