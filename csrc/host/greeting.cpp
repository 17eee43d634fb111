#include "host/greeting.h"

#include "host/socket.h"

namespace meshccl {

Hearing IncomingGreeting::read_from(const Descriptor& socket) {
  const auto rest = std::as_writable_bytes(std::span(&greeting, 1)).subspan(received);
  const ssize_t count = receive_with_descriptor(socket, rest, attached);
  if (count == 0 || (count < 0 && !should_try_again())) return Hearing::closed;
  if (count > 0) received += count;
  return received == sizeof greeting ? Hearing::whole : Hearing::partial;
}

}  // namespace meshccl
