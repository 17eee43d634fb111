#include "cuda/arenas.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "base/error.h"
#include "base/numbers.h"
#include "schedule/plan.h"

namespace meshccl::cuda {
namespace {

template <class Value>
std::vector<Value> gathered(const Members& members, const Value& own) {
  std::vector<Value> all(members.ranks);
  members.all_gather(&own, all.data(), sizeof own);
  return all;
}

// A group takes at most a quarter of the multiprocessors, or two groups could starve each other
// into a deadlock. Slots shrink as ranks are added, which keeps the arena under 64 MiB.
device::Geometry geometry_for(int ranks, int multiprocessors) {
  const int tracks = std::clamp(multiprocessors / 4, 1, device::kMaxTracks);
  const size_t message = std::min(128 * kKiB, round_down(512 * kKiB / ranks, 4 * kKiB));
  return {.ranks = static_cast<u32>(ranks),
          .tracks = static_cast<u32>(tracks),
          .bulk_message_bytes = static_cast<u32>(message),
          .scratch_bytes = static_cast<u32>(kScratchPerWidth * message)};
}

template <class Value>
Value* as_pointer(Address address) {
  return reinterpret_cast<Value*>(address);  // NOLINT(performance-no-int-to-ptr)
}

struct RetiredArena {
  Context context;
  Address address;
  std::function<bool()> have_peers_left;
};

struct Retired {
  std::mutex mutex;
  std::list<RetiredArena> arenas;
};

Retired& retired() {
  static auto* const all = new Retired;  // outlives every group
  return *all;
}

}  // namespace

void free_abandoned_arenas() {
  const std::scoped_lock lock(retired().mutex);
  retired().arenas.remove_if([](const RetiredArena& arena) {
    if (!arena.have_peers_left()) return false;
    attempt_in(arena.context, [&] { driver().free.attempt(arena.address); });
    return true;
  });
}

Arenas::Arenas(const Gpu& gpu, const Members& members)
    : gpu_(gpu),
      rank_(members.rank),
      have_peers_left_(members.have_peers_left),
      arenas_(members.ranks) {
  try {
    connect(members);
  } catch (...) {
    release();
    throw;
  }
}

void Arenas::connect(const Members& members) {
  const ContextScope scope(gpu_.context());
  const int fewest = std::ranges::min(gathered(members, gpu_.multiprocessors()));
  geometry_ = geometry_for(members.ranks, fewest);

  void* status = nullptr;
  driver().allocate_host(&status, sizeof(device::Status), kHostAllocDeviceMap);
  status_ = new (status) device::Status{};
  driver().device_address(&status_on_device_, status, 0);

  // Zeroed before any peer knows of it.
  driver().allocate(&arenas_[rank_], geometry_.arena_bytes());
  gpu_.zero_now(arenas_[rank_], geometry_.arena_bytes());
  if (members.ranks == 1) return;

  IpcHandle own{};
  driver().export_memory(&own, arenas_[rank_]);
  const std::vector<IpcHandle> handles = gathered(members, own);
  for (int peer = 0; peer < members.ranks; ++peer) {
    if (peer == rank_) continue;
    try {
      driver().open_memory(&arenas_[peer], handles[peer], kLazyEnablePeerAccess);
    } catch (const GroupError& error) {
      throw GroupError(concat("cannot map the GPU memory of rank ", peer, ": ", error.what(),
                              ". CUDA tensors need peer access between the ranks' GPUs; without "
                              "it, use the backend \"cpu:meshccl,cuda:nccl\""));
    }
  }
  // Nobody may finish a call and exit while another has yet to map its arena.
  gathered(members, 0);
}

void Arenas::release() {
  attempt_in(gpu_.context(), [&] {
    for (int rank = 0; rank < count_of(arenas_); ++rank) {
      if (rank != rank_ && arenas_[rank] != 0) driver().close_memory.attempt(arenas_[rank]);
    }
    if (status_ != nullptr) driver().free_host.attempt(status_);
  });
  if (arenas_[rank_] == 0) return;
  const std::scoped_lock lock(retired().mutex);
  retired().arenas.push_back({gpu_.context(), arenas_[rank_], have_peers_left_});
}

void Arenas::describe(device::Launch& launch) const {
  std::ranges::transform(arenas_, launch.arenas, as_pointer<u8>);
  launch.status = as_pointer<device::Status>(status_on_device_);
  launch.geometry = geometry_;
  launch.rank = rank_;
}

std::optional<device::Fault> Arenas::fault() const {
  const u64 word = std::atomic_ref(status_->fault).load();
  if (word == 0) return std::nullopt;
  return device::Fault::from_word(word);
}

void Arenas::abort() {
  std::atomic_ref(status_->abort).store(1);
}

}  // namespace meshccl::cuda
