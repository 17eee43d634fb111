// Lines on stderr, as many as MESHCCL_DEBUG asks for.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>

#include "base/error.h"

namespace meshccl {

enum class LogLevel : uint8_t { warn, info, trace };

inline std::atomic<LogLevel> log_level = LogLevel::warn;

inline bool logs(LogLevel level) {
  return level <= log_level.load(std::memory_order_relaxed);
}

template <class... Parts>
void log(LogLevel level, const Parts&... parts) {
  if (logs(level)) std::fputs(concat("meshccl: ", parts..., "\n").c_str(), stderr);
}

}  // namespace meshccl
