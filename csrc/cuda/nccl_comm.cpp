#include "cuda/nccl_comm.h"

#include <thread>
#include <utility>

#include "base/error.h"

namespace meshccl::cuda {
namespace {

// ncclCommDestroy waits for every graph that holds one of its calls to be destroyed.
constexpr std::chrono::seconds kEndingPatience{3};

// Longer than any group of calls takes, unless it waits for a peer to connect.
constexpr Milliseconds kBusyPatience{250};

std::future<void> in_background(Context context, std::function<void()> action) {
  std::packaged_task<void()> task([context, action = std::move(action)] {
    pthread_setname_np(pthread_self(), "meshccl-nccl");
    attempt_in(context, action);
  });
  std::future<void> end = task.get_future();
  std::thread(std::move(task)).detach();
  return end;
}

// NCCL_COMM_BLOCKING=0 makes calls return before they are done.
int settled(int result, nccl::Comm comm, const std::atomic<bool>& is_aborted) {
  while (result == nccl::kInProgress && !is_aborted) {
    std::this_thread::yield();
    if (const int failure = nccl::api().async_error.attempt(comm, &result); failure != 0)
      return failure;
  }
  return result;
}

// Shared with the thread that makes the communicator. If nobody takes that, it is aborted.
struct Making {
  explicit Making(Context where) : context(where) {}
  Making(const Making&) = delete;
  Making& operator=(const Making&) = delete;

  ~Making() {
    if (comm != nullptr)
      in_background(context, [unwanted = comm] { nccl::api().abort.attempt(unwanted); });
  }

  Context context;
  nccl::Comm comm = nullptr;
  int result = -1;
  std::string failure;
};

}  // namespace

NcclComm::~NcclComm() {
  if (is_connected() && !is_aborted_) {
    ending_ = in_background(site_.gpu.context(),
                            [comm = comm_.load()] { nccl::api().destroy.attempt(comm); });
  }
  if (ending_.valid()) ending_.wait_for(kEndingPatience);
}

std::string NcclComm::connect(const Job& occasion) {
  if (!site_.survey.nccl_obstacle().empty()) return std::string(site_.survey.nccl_obstacle());
  Members& members = site_.members;
  const std::string own_rank = concat("on rank ", members.rank_in_group(members.rank()), ", ");

  nccl::UniqueId id{};
  const int drawn = members.rank() == 0 ? nccl::api().unique_id.attempt(&id) : 0;
  std::string obstacle =
      members.first_obstacle(drawn == 0 ? "" : own_rank + nccl::describe(drawn), occasion);
  if (!obstacle.empty()) return obstacle;
  id = members.all_gather(id, occasion)[0];

  nccl::Config config;
  if (site_.survey.block_cap() > 0) config.max_blocks = site_.survey.block_cap();
  const auto making = std::make_shared<Making>(site_.gpu.context());
  const std::future<void> made =
      in_background(making->context, [=, rank = members.rank(), ranks = members.ranks()]() mutable {
        const int result = nccl::api().init.attempt(&making->comm, ranks, id, rank, &config);
        making->result = settled(result, making->comm, false);
        if (making->result != 0) making->failure = nccl::describe(making->result);
      });

  // If one member fails, NCCL leaves the others waiting. So they keep comparing notes.
  const Clock::time_point deadline = Clock::now() + occasion.call.timeout;
  while (true) {
    members.check();
    const bool is_over = made.wait_for(2 * kWaitSlice) == std::future_status::ready;
    if (is_over && making->result != 0)
      obstacle = own_rank + "NCCL failed to start: " + making->failure;
    if (!is_over && Clock::now() > deadline) obstacle = own_rank + "NCCL did not start in time";
    obstacle = members.first_obstacle(obstacle, occasion);
    if (!obstacle.empty()) return obstacle;
    if (std::ranges::min(members.all_gather<int>(is_over ? 1 : 0, occasion)) == 1) break;
  }
  comm_ = std::exchange(making->comm, nullptr);
  return "";
}

void NcclComm::group(const std::function<void(nccl::Comm)>& add) {
  const std::scoped_lock lock(in_use_);
  if (is_aborted_) throw GroupError("NCCL was aborted");
  nccl::api().group_start();
  try {
    add(comm_);
  } catch (...) {
    nccl::api().group_end.attempt();  // or this thread's later calls would join the group
    throw;
  }
  const int result = settled(nccl::api().group_end.attempt(), comm_, is_aborted_);
  if (result != 0) nccl::Api::fail("ncclGroupEnd", result);
}

std::optional<std::string> NcclComm::error() const {
  if (!is_connected() || is_aborted_) return std::nullopt;
  int result = 0;
  nccl::api().async_error.attempt(comm_, &result);
  if (result == 0 || result == nccl::kInProgress) return std::nullopt;
  return nccl::describe(result);
}

// Aborting frees the communicator, so it waits for a group of calls to be made. But it is also the
// only way to end one that is stuck.
void NcclComm::abort() {
  if (!is_connected() || is_aborted_.exchange(true)) return;
  const std::unique_lock lock(in_use_, kBusyPatience);
  ending_ = in_background(site_.gpu.context(),
                          [comm = comm_.load()] { nccl::api().abort.attempt(comm); });
}

}  // namespace meshccl::cuda
