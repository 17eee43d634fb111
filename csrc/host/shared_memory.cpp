#include "host/shared_memory.h"

#include <sys/mman.h>
#include <unistd.h>

namespace meshccl {

Descriptor make_shared_memory(size_t bytes) {
  Descriptor memory = Descriptor::checked([] { return memfd_create("meshccl", MFD_CLOEXEC); },
                                          "create shared memory");
  if (ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0)
    throw_system_error("size shared memory");
  return memory;
}

std::shared_ptr<std::byte> map_shared_memory(const Descriptor& memory, size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (mapping == MAP_FAILED) throw_system_error("map shared memory");
  return {static_cast<std::byte*>(mapping), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace meshccl
