#include "device_memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

namespace emulator {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

struct Range {
  uintptr_t first = 0;
  uintptr_t end = 0;
};

struct Mappings {
  std::mutex mutex;
  std::map<uintptr_t, Range> by_end;
  std::atomic<uint64_t> unmaps = 0;
};

Mappings& mappings() {
  static auto* const all = new Mappings;  // streams may still run at exit
  return *all;
}

uintptr_t number(const void* address) {
  return reinterpret_cast<uintptr_t>(address);
}

void* flipped(const void* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(number(address) ^ kDeviceBit);
}

bool is_mapped(Range wanted) {
  // Looking every access up under the lock would take most of the tests' time.
  thread_local std::array<Range, 8> recent;
  thread_local uint64_t known_unmaps = 0;
  thread_local size_t next = 0;
  if (const uint64_t unmaps = mappings().unmaps; unmaps != known_unmaps) {
    recent = {};
    known_unmaps = unmaps;
  }
  const auto covers = [&](Range range) {
    return range.first <= wanted.first && wanted.end <= range.end;
  };
  if (std::ranges::any_of(recent, covers)) return true;

  const std::scoped_lock lock(mappings().mutex);
  const auto found = mappings().by_end.lower_bound(wanted.end);
  if (found == mappings().by_end.end() || !covers(found->second)) return false;
  recent[next++ % recent.size()] = found->second;
  return true;
}

}  // namespace

void* map(void* host, size_t bytes) {
  const uintptr_t first = number(flipped(host));
  const std::scoped_lock lock(mappings().mutex);
  mappings().by_end[first + bytes] = {first, first + bytes};
  return flipped(host);
}

size_t unmap(const void* device) {
  const std::scoped_lock lock(mappings().mutex);
  const auto found = mappings().by_end.upper_bound(number(device));
  if (found == mappings().by_end.end() || found->second.first != number(device)) return 0;
  const size_t bytes = found->second.end - found->second.first;
  mappings().by_end.erase(found);
  ++mappings().unmaps;
  return bytes;
}

void* on_host(const void* device) {
  return device == nullptr ? nullptr : flipped(device);
}

void* on_device(const void* host) {
  return flipped(host);
}

void* access(const void* device, size_t bytes, size_t alignment) {
  if (number(device) % alignment != 0) crash("misaligned address");
  if (!is_mapped({number(device), number(device) + bytes})) crash("illegal memory access");
  return flipped(device);
}

void crash(const char* what) {
  std::fprintf(stderr, "emulated GPU: %s\n", what);
  std::abort();
}

}  // namespace emulator
