#include "host/transports.h"

#include <cerrno>

namespace meshccl {

std::unique_ptr<Channel> dial_channel(Transport transport, const ChannelShape& shape,
                                      const Connect& connect) {
  if (transport == Transport::tcp) return make_tcp_channel(connect({}), shape);
  const Descriptor memory = make_channel_memory(shape);
  return make_shm_channel(connect(memory), memory, shape, true);
}

std::unique_ptr<Channel> accept_channel(Transport transport, const ChannelShape& shape,
                                        Descriptor socket, Descriptor attached) {
  if (transport == Transport::tcp) return make_tcp_channel(std::move(socket), shape);
  return make_shm_channel(std::move(socket), attached_memory(std::move(attached)), shape, false);
}

Descriptor attached_memory(Descriptor attached) {
  if (attached) return attached;
  errno = EMFILE;  // the kernel drops a descriptor that the receiver has no room for
  throw_system_error("receive shared memory");
}

}  // namespace meshccl
