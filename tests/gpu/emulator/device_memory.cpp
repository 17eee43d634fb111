#include "device_memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>

#include "crash.h"
#include "sanitizers.h"

namespace emulator {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;

std::mutex mutex;
std::atomic<uint64_t> removals = 0;

std::map<uintptr_t, Region>& regions_by_end() {
  static auto* const all = new std::map<uintptr_t, Region>;  // streams may still run at exit
  return *all;
}

bool holds(const Region& region, const void* address, size_t bytes) {
  const uintptr_t offset = as_number(address) - as_number(region.start);
  return offset < region.bytes && bytes <= region.bytes - offset;
}

// Looking every access up under the lock would take most of the tests' time.
struct RecentRegions {
  std::array<Region, 16> regions;
  size_t next = 0;
  uint64_t known_removals = 0;
};

}  // namespace

bool add_region(const Region& region) {
  const UnobservedLock lock(mutex);
  const uintptr_t end = as_number(region.start) + region.bytes;
  const auto next = regions_by_end().upper_bound(as_number(region.start));
  if (next != regions_by_end().end() && as_number(next->second.start) < end) return false;
  regions_by_end()[end] = region;
  return true;
}

std::optional<Region> remove_region(const void* start, Origin origin) {
  const UnobservedLock lock(mutex);
  const auto found = regions_by_end().upper_bound(as_number(start));
  if (found == regions_by_end().end()) return std::nullopt;
  const Region region = found->second;
  if (region.start != start || region.origin != origin) return std::nullopt;
  regions_by_end().erase(found);
  ++removals;
  return region;
}

std::optional<Region> region_holding(const void* address, size_t bytes) {
  const UnobservedLock lock(mutex);
  const auto found = regions_by_end().upper_bound(as_number(address));
  if (found == regions_by_end().end() || !holds(found->second, address, bytes)) return std::nullopt;
  return found->second;
}

bool is_accessible(const void* device, size_t bytes) {
  if (bytes == 0) return true;
  thread_local RecentRegions recent;
  const uint64_t removals_now = removals;
  const auto holds_it = [&](const Region& region) { return holds(region, device, bytes); };
  const bool is_current = recent.known_removals == removals_now;
  if (is_current && std::ranges::any_of(recent.regions, holds_it)) return true;

  const Unobserved unobserved;
  if (!is_current) recent = {.regions = {}, .known_removals = removals_now};
  const std::optional<Region> region = region_holding(device, bytes);
  if (!region || !region->is_open_to_kernels) return false;
  recent.regions[recent.next++ % recent.regions.size()] = *region;
  return true;
}

bool is_pinned(const void* host, size_t bytes) {
  const std::optional<Region> region = region_holding(host, bytes);
  return bytes == 0 || (region && region->is_on_host());
}

void* map(void* host, size_t bytes) {
  if (!add_region({on_device(host), bytes})) crash("memory was mapped twice");
  return on_device(host);
}

size_t unmap(const void* device) {
  return remove_region(device, Origin::tensor).value_or(Region{}).bytes;
}

void* on_host(const void* device) {
  return as_pointer(as_number(device) & ~kDeviceBit);
}

void* on_device(const void* host) {
  return as_pointer(as_number(host) | kDeviceBit);
}

void* access(const void* device, size_t bytes, size_t alignment) {
  if ((as_number(device) & (alignment - 1)) != 0) crash("misaligned address");
  if (!is_accessible(device, bytes)) crash("illegal memory access");
  return on_host(device);
}

}  // namespace emulator
