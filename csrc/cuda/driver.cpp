#include "cuda/driver.h"

#include <dlfcn.h>

#include "base/error.h"

namespace meshccl::cuda {
namespace {

std::string& library_path() {
  static std::string path = "libcuda.so.1";
  return path;
}

}  // namespace

void set_driver_library(std::string path) {
  library_path() = std::move(path);
}

void* find_in_driver(const char* symbol) {
  void* library = dlopen(library_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw GroupError(concat("cannot open the CUDA driver: ", dlerror()));
  void* function = dlsym(library, symbol);
  if (function == nullptr) {
    throw GroupError(concat("the CUDA driver lacks ", symbol, "; update it to CUDA 12 or later"));
  }
  return function;
}

void throw_driver_error(const char* symbol, Result result) {
  const char* text = nullptr;
  driver().error_string.attempt(result, &text);
  throw GroupError(concat(symbol, " failed: ", text ? text : "unknown error", " (", result, ")"));
}

const Driver& driver() {
  static const Driver table;
  return table;
}

uint64_t capture_id(Stream stream) {
  if (stream == nullptr) return 0;
  int status = 0;
  uint64_t id = 0;
  driver().capture_info(stream, &status, &id, nullptr, nullptr, nullptr);
  return status == kCaptureActive ? id : 0;
}

}  // namespace meshccl::cuda
