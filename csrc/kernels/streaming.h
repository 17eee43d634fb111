#pragma once

#include <cstddef>

namespace meshccl {

// A copy that goes past the cache, and so spares reading the lines that it overwrites. It is for
// memory that would be evicted before it is used. Arm cores find that out by themselves.
void stream_copy(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace meshccl
