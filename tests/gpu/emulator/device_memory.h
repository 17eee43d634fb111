// Device memory. Its addresses have a high bit set, so the host crashes if it touches one, and a
// kernel's every access is checked against what is allocated.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Makes host memory visible to the device, and returns its address there.
void* map(void* host, size_t bytes);
size_t unmap(const void* device);  // returns its length, or 0 if it was not mapped

void* on_host(const void* device);
void* on_device(const void* host);

// For kernels: ends the process if the access is misaligned or out of bounds.
void* access(const void* device, size_t bytes, size_t alignment);

[[noreturn]] void crash(const char* what);

}  // namespace emulator
