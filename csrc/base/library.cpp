#include "base/library.h"

#include <dlfcn.h>

#include <map>

#include "base/error.h"

namespace meshccl {
namespace {

std::map<std::string, std::string>& substitutes() {
  static auto* const paths = new std::map<std::string, std::string>;  // outlives every thread
  return *paths;
}

}  // namespace

void substitute_library(const std::string& name, const std::string& path) {
  substitutes()[name] = path;
}

void* find_symbol(const char* library, const char* symbol) {
  const auto substitute = substitutes().find(library);
  const char* path = substitute != substitutes().end() ? substitute->second.c_str() : library;
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw GroupError(concat("cannot open ", library, ": ", dlerror()));
  void* function = dlsym(handle, symbol);
  if (function == nullptr) throw GroupError(concat(library, " lacks ", symbol, "; update it"));
  return function;
}

}  // namespace meshccl
