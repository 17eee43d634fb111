#include "host/descriptor.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace meshccl {

void throw_system_error(std::string_view action) {
  const int code = errno;
  std::string_view advice;
  if (code == EMFILE || code == ENFILE) advice = "; raise the limit on open files (ulimit -n)";
  if (code == ENOMEM) advice = "; free some memory, or raise the container's limit";
  throw GroupError(concat("cannot ", action, ": ", std::system_category().message(code), advice));
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor Descriptor::checked(int number, std::string_view action) {
  if (number < 0) throw_system_error(action);
  return Descriptor(number);
}

Doorbell::Doorbell()
    : event_(Descriptor::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {}

void Doorbell::ring() const {
  eventfd_write(event_.get(), 1);
}

void Doorbell::await() const {
  pollfd watch{event_.get(), POLLIN, 0};
  poll(&watch, 1, -1);
  silence();
}

void Doorbell::silence() const {
  eventfd_t rings = 0;
  eventfd_read(event_.get(), &rings);
}

}  // namespace meshccl
