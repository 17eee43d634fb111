#include "cuda/nccl.h"

#include "base/error.h"

namespace meshccl::nccl {
namespace {

template <class Argument>
std::string text_from(const char* symbol, Argument argument) {
  const auto function =
      reinterpret_cast<const char* (*)(Argument)>(find_symbol(Api::kName, symbol));
  const char* text = function(argument);
  return text != nullptr ? text : "";
}

}  // namespace

void Api::fail(const char* symbol, int result) {
  throw GroupError(concat(symbol, " failed: ", describe(result)));
}

const Api& api() {
  static const Api table;
  return table;
}

int usable_version() {
  try {
    int version = 0;
    api().version(&version);
    return version >= kOldestVersion ? version : 0;
  } catch (const GroupError&) {
    return 0;
  }
}

std::string describe(int result) {
  const std::string last = text_from("ncclGetLastError", Comm{});
  return text_from("ncclGetErrorString", result) + (last.empty() ? "" : ": " + last);
}

}  // namespace meshccl::nccl
