// A ring of slots each way, in a memfd. Each counter has one writer, and only grows.
// The Unix socket that brought the memfd stays open, to wake a sleeper and to show a peer's death.
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "base/numbers.h"
#include "host/channel.h"
#include "host/socket.h"

namespace meshccl {
namespace {

constexpr size_t kLineBytes = 64;

// A short payload travels in the cache line of its flag; a longer one follows that line.
struct alignas(kLineBytes) Slot {
  std::atomic<uint64_t> number;  // of its message, from 1; stored last
  Header header;
  std::byte short_payload[kLineBytes - sizeof(uint64_t) - sizeof(Header)];

  std::byte* payload(size_t bytes) {
    return bytes <= sizeof short_payload ? short_payload : reinterpret_cast<std::byte*>(this + 1);
  }
};

// What one end writes. Two lines apart, since processors fetch lines in pairs.
struct End {
  alignas(2 * kLineBytes) std::atomic<uint64_t> released;
  alignas(2 * kLineBytes) std::atomic<bool> is_asleep;
};

size_t slot_bytes(const ChannelShape& shape) {
  return round_up(sizeof(Slot) + shape.message_bytes, 2 * kLineBytes);
}

size_t memory_bytes(const ChannelShape& shape) {
  return 2 * (sizeof(End) + shape.messages * slot_bytes(shape));
}

class ShmChannel final : public Channel {
 public:
  ShmChannel(Descriptor socket, const Descriptor& memory, const ChannelShape& shape, int side)
      : socket_(std::move(socket)), shape_(shape), slot_bytes_(slot_bytes(shape)) {
    mapping_ =
        mmap(nullptr, memory_bytes(shape), PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
    if (mapping_ == MAP_FAILED) throw_system_error("map shared memory");
    auto* ends = static_cast<End*>(mapping_);
    own_ = &ends[side];
    peer_ = &ends[1 - side];
    auto* rings = reinterpret_cast<std::byte*>(ends + 2);
    outgoing_ = rings + side * shape.messages * slot_bytes_;
    incoming_ = rings + (1 - side) * shape.messages * slot_bytes_;
  }

  ShmChannel(const ShmChannel&) = delete;
  ShmChannel& operator=(const ShmChannel&) = delete;
  ~ShmChannel() override { munmap(mapping_, memory_bytes(shape_)); }

  bool try_send(const Header& header, std::span<const Piece> pieces) override {
    std::byte* to = try_reserve(header.bytes);
    if (to == nullptr) return false;
    for (const Piece piece : pieces) {
      if (!piece.empty()) std::memcpy(to, piece.data(), piece.size());
      to += piece.size();
    }
    commit(header);
    return true;
  }

  std::byte* try_reserve(size_t bytes) override {
    return has_room() ? slot(outgoing_, sent_).payload(bytes) : nullptr;
  }

  void commit(const Header& header) override {
    Slot& next = slot(outgoing_, sent_);
    next.header = header;
    publish(next.number, ++sent_);
  }

  const Header* try_header() override {
    Slot& next = slot(incoming_, received_);
    return next.number.load() == received_ + 1 ? &next.header : nullptr;
  }

  const std::byte* try_payload(std::byte* /*landing*/) override {
    Slot& next = slot(incoming_, received_);
    return next.payload(next.header.bytes);
  }

  void release() override { publish(own_->released, ++received_); }

  bool prepare_to_sleep(Direction direction, pollfd& watch) override {
    watch = {socket_.get(), POLLIN, 0};
    own_->is_asleep.store(true);
    return direction == Direction::send ? !has_room() : try_header() == nullptr;
  }

  void wake_up() override {
    own_->is_asleep.store(false);
    char knocks[64];
    const ssize_t received = recv(socket_.get(), knocks, sizeof knocks, 0);
    if (received == 0 || (received < 0 && !should_try_again())) is_closed_ = true;
  }

  bool is_closed(Direction /*direction*/) const override { return is_closed_; }

 private:
  Slot& slot(std::byte* ring, uint64_t message) const {
    return *reinterpret_cast<Slot*>(ring + message % shape_.messages * slot_bytes_);
  }

  // Looks at the peer's cache line only when the ring seems full.
  bool has_room() {
    if (sent_ - known_released_ == shape_.messages) known_released_ = peer_->released.load();
    return sent_ - known_released_ < shape_.messages;
  }

  // Sequentially consistent, as in prepare_to_sleep: either the sleeper sees the counter, or this
  // sees the sleeper.
  void publish(std::atomic<uint64_t>& counter, uint64_t value) {
    counter.store(value);
    if (peer_->is_asleep.load() && peer_->is_asleep.exchange(false)) {
      send(socket_.get(), "!", 1, MSG_NOSIGNAL);
    }
  }

  Descriptor socket_;
  ChannelShape shape_;
  size_t slot_bytes_;
  void* mapping_;
  End* own_;
  End* peer_;
  std::byte* outgoing_;
  std::byte* incoming_;
  uint64_t sent_ = 0;
  uint64_t known_released_ = 0;
  uint64_t received_ = 0;
  bool is_closed_ = false;
};

}  // namespace

Descriptor make_channel_memory(const ChannelShape& shape) {
  Descriptor memory =
      Descriptor::checked(memfd_create("meshccl", MFD_CLOEXEC), "create shared memory");
  if (ftruncate(memory.get(), static_cast<off_t>(memory_bytes(shape))) != 0) {
    throw_system_error("size shared memory");
  }
  return memory;
}

std::unique_ptr<Channel> make_shm_channel(Descriptor socket, const Descriptor& memory,
                                          const ChannelShape& shape, bool made_memory) {
  return std::make_unique<ShmChannel>(std::move(socket), memory, shape, made_memory ? 0 : 1);
}

}  // namespace meshccl
