// Holds csrc/cuda/driver.h against NVIDIA's cuda.h. It passes by compiling.
#define __CUDA_API_VERSION_INTERNAL  // also declares the versioned entry points
#include <cuda.h>

#include <type_traits>

#include "cuda/driver.h"

using namespace meshccl::cuda;

// Whether two types are passed alike. Ours are ints where NVIDIA has enums, and void* for
// arguments that are always null.
template <class Ours, class Theirs>
constexpr bool is_alike() {
  if constexpr (std::is_same_v<Ours, Theirs>) {
    return true;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return std::is_same_v<Ours, void*> ||
           is_alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else if constexpr (std::is_enum_v<Theirs>) {
    return std::is_same_v<Ours, int> && sizeof(Theirs) == sizeof(int);
  } else {
    return std::is_same_v<Ours, IpcHandle> && std::is_same_v<Theirs, CUipcMemHandle>;
  }
}

template <class... Ours, class... Theirs>
constexpr bool matches(Entry<Ours...> Driver::* /*ours*/, CUresult (* /*theirs*/)(Theirs...)) {
  return (is_alike<Ours, Theirs>() && ...);
}

// A static_assert(matches(...)) for each entry of Driver, which the test writes from driver.h.
#include "driver_entries.inc"

static_assert(sizeof(IpcHandle) == sizeof(CUipcMemHandle));
static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(kMaxThreadsPerBlock == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
static_assert(kCaptureActive == CU_STREAM_CAPTURE_STATUS_ACTIVE);
static_assert(kHostAllocDeviceMap == CU_MEMHOSTALLOC_DEVICEMAP);
static_assert(kLazyEnablePeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
