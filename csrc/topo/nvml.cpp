#include "topo/nvml.h"

#include "base/error.h"

namespace meshccl::nvml {

void Api::fail(const char* symbol, int result) {
  throw GroupError(concat(symbol, " failed with error ", result));
}

}  // namespace meshccl::nvml
