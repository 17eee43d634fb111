#include "cuda/driver.h"

#include <map>
#include <mutex>

#include "base/error.h"

namespace meshccl::cuda {

void Driver::fail(const char* symbol, Result result) {
  const char* text = nullptr;
  driver().error_string.attempt(result, &text);
  throw GroupError(concat(symbol, " failed: ", text ? text : "unknown error", " (", result, ")"));
}

const Driver& driver() {
  static const Driver table;
  return table;
}

Context primary_context(int ordinal) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, Context>;  // outlives every group
  const std::scoped_lock lock(mutex);
  Context& context = (*contexts)[ordinal];
  if (context == nullptr) {
    int handle = 0;
    driver().device_get(&handle, ordinal);
    driver().retain_primary_context(&context, handle);
  }
  return context;
}

uint64_t capture_id(int ordinal, Stream stream) {
  if (stream == nullptr) return 0;  // the default stream cannot be captured
  const ContextScope scope(primary_context(ordinal));
  int status = 0;
  uint64_t id = 0;
  driver().capture_info(stream, &status, &id, nullptr, nullptr, nullptr);
  return status == kCaptureActive ? id : 0;
}

}  // namespace meshccl::cuda
