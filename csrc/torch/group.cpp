#include "torch/group.h"

#include "torch/interpreter.h"

namespace meshccl {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<Group>> groups;
};

Registry& registry() {
  static Registry all;
  return all;
}

}  // namespace

std::shared_ptr<Group> Group::join(Store& store, const GroupOptions& options) {
  auto group = std::make_shared<Group>(std::make_shared<Communicator>(store, options));
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().groups, [](const auto& other) { return other.expired(); });
  registry().groups.push_back(group);
  return group;
}

void Group::close_all() {
  std::unique_lock lock(registry().mutex);
  const auto groups = std::exchange(registry().groups, {});
  lock.unlock();
  // Closing one waits for every kernel on the GPU, so first those of all groups must end.
  for (const auto& weak : groups) {
    const auto group = weak.lock();
    if (!group) continue;
    if (const auto communicator = group->communicator())
      without_gil([&] { communicator->leave(); });
  }
  for (const auto& weak : groups) {
    if (const auto group = weak.lock()) group->close();
  }
}

std::shared_ptr<Communicator> Group::communicator() const {
  if (is_inherited()) return nullptr;
  const std::scoped_lock lock(mutex_);
  return communicator_;
}

void Group::close() {
  if (is_inherited()) {
    // A forked child has none of the threads, and must not speak for its parent: leak it all.
    new std::pair(std::move(communicator_), completions_);  // NOLINT(bugprone-unused-return-value)
    return;
  }
  std::unique_lock lock(mutex_);
  std::shared_ptr<Communicator> communicator = std::move(communicator_);
  lock.unlock();
  without_gil([&] {
    // Another thread's call may keep it alive. A call beneath this handler cannot end yet.
    if (communicator && !is_handling_interrupt()) communicator->leave();
    communicator.reset();
    completions_->close();
  });
}

}  // namespace meshccl
