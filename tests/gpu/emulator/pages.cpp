#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "sanitizers.h"

namespace emulator {
namespace {

size_t page_bytes() {
  return sysconf(_SC_PAGESIZE);
}

size_t with_edges(size_t bytes) {
  const size_t pages = (bytes + page_bytes() - 1) / page_bytes();
  return (pages + 2) * page_bytes();
}

}  // namespace

void* map_pages(size_t bytes, int flags, int descriptor) {
  const size_t whole_bytes = with_edges(bytes);
  void* whole = mmap(nullptr, whole_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (whole == MAP_FAILED) return nullptr;
  std::byte* memory = static_cast<std::byte*>(whole) + page_bytes();
  if (mmap(memory, bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, descriptor, 0) == MAP_FAILED) {
    munmap(whole, whole_bytes);
    return nullptr;
  }
  poison(whole, page_bytes());
  poison(memory + bytes, whole_bytes - page_bytes() - bytes);
  return memory;
}

void unmap_pages(void* memory, size_t bytes) {
  void* whole = static_cast<std::byte*>(memory) - page_bytes();
  unpoison(whole, with_edges(bytes));
  munmap(whole, with_edges(bytes));
}

bool has_pages(const void* memory, size_t bytes) {
  const size_t offset = reinterpret_cast<uintptr_t>(memory) % page_bytes();
  auto* page = const_cast<std::byte*>(static_cast<const std::byte*>(memory)) - offset;
  return msync(page, offset + bytes, MS_ASYNC) == 0;
}

}  // namespace emulator
