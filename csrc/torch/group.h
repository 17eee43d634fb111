// What a backend owns that has threads, and how it ends.
#pragma once

#include "comm/communicator.h"
#include "torch/completions.h"
#include "torch/future_watch.h"

namespace meshccl {

class Group {
 public:
  // Collective.
  static std::shared_ptr<Group> join(Store& store, const GroupOptions& options);

  // For when the interpreter exits, after which no thread may ask for the GIL.
  static void close_all();

  explicit Group(std::shared_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)) {}

  // Null once closed, and in a forked child. A call in progress keeps its own reference.
  std::shared_ptr<Communicator> communicator() const;
  const std::shared_ptr<Completions>& completions() const { return completions_; }
  const std::shared_ptr<FutureWatch>& watch() const { return watch_; }

  // Fails the calls that are pending, and lets their futures' callbacks finish.
  void close();

 private:
  bool is_inherited() const { return forks_ != fork_count(); }

  int forks_ = fork_count();
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Completions> completions_ = std::make_shared<Completions>();
  std::shared_ptr<FutureWatch> watch_ = std::make_shared<FutureWatch>(communicator_, completions_);
};

}  // namespace meshccl
