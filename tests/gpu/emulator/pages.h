// Mapped memory between two pages that nothing may touch, so that an overrun cannot land in a
// neighbour.
#pragma once

#include <cstddef>

namespace emulator {

// `flags` and `descriptor` are mmap's. Null if it fails.
void* map_pages(size_t bytes, int flags, int descriptor = -1);
void unmap_pages(void* memory, size_t bytes);

// Whether the process has memory at all of these addresses.
bool has_pages(const void* memory, size_t bytes);

}  // namespace emulator
