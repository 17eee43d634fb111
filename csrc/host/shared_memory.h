// Memory that has no name in any file system, so that nothing is left of it after SIGKILL.
#pragma once

#include <memory>

#include "host/descriptor.h"

namespace meshccl {

// Zeroed.
Descriptor make_shared_memory(size_t bytes);

// It stays mapped while a copy of the pointer is left.
std::shared_ptr<std::byte> map_shared_memory(const Descriptor& memory, size_t bytes);

}  // namespace meshccl
