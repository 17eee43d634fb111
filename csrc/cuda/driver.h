// The CUDA driver, opened at run time, so that meshccl builds and loads where there is none.
// tests/gpu/driver_abi.cpp holds these declarations against NVIDIA's cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

// The driver's own names for its handles.
struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace meshccl::cuda {

using Result = int;
using Address = unsigned long long;
using Context = CUctx_st*;
using Event = CUevent_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Stream = CUstream_st*;

struct IpcHandle {
  char bytes[64];
};

constexpr Result kSuccess = 0;
constexpr Result kNotReady = 600;
constexpr int kMultiprocessorCount = 16;  // a device attribute
constexpr int kMaxThreadsPerBlock = 0;    // a function attribute
constexpr int kCaptureActive = 1;         // a capture status
constexpr unsigned kHostAllocDeviceMap = 2;
constexpr unsigned kLazyEnablePeerAccess = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kStreamNonBlocking = 1;

void* find_in_driver(const char* symbol);
[[noreturn]] void throw_driver_error(const char* symbol, Result result);

template <class... Arguments>
class Entry {
 public:
  using Pointer = Result (*)(Arguments...);

  explicit Entry(const char* symbol)
      : symbol_(symbol), function_(reinterpret_cast<Pointer>(find_in_driver(symbol))) {}

  // Throws a GroupError if the call fails.
  void operator()(Arguments... arguments) const {
    if (const Result result = function_(arguments...); result != kSuccess) {
      throw_driver_error(symbol_, result);
    }
  }

  // For clean-up, which may run after the driver has shut down.
  Result attempt(Arguments... arguments) const { return function_(arguments...); }

 private:
  const char* symbol_;
  Pointer function_;
};

struct Driver {
  Entry<Result, const char**> error_string{"cuGetErrorString"};
  Entry<int*, int> device_get{"cuDeviceGet"};
  Entry<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Entry<Context*, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Entry<Context> push_context{"cuCtxPushCurrent_v2"};
  Entry<Context*> pop_context{"cuCtxPopCurrent_v2"};
  Entry<> synchronize_context{"cuCtxSynchronize"};

  Entry<Module*, const char*> load_module{"cuModuleLoad"};
  Entry<Function*, Module, const char*> get_function{"cuModuleGetFunction"};
  Entry<int*, int, Function> function_attribute{"cuFuncGetAttribute"};
  Entry<Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream,
        void**, void**>
      launch{"cuLaunchKernel"};

  Entry<Address*, size_t> allocate{"cuMemAlloc_v2"};
  Entry<Address> free{"cuMemFree_v2"};
  Entry<Address, unsigned char, size_t, Stream> fill_async{"cuMemsetD8Async"};
  Entry<void**, size_t, unsigned> allocate_host{"cuMemHostAlloc"};
  Entry<void*> free_host{"cuMemFreeHost"};
  Entry<Address*, void*, unsigned> device_address{"cuMemHostGetDevicePointer_v2"};
  Entry<IpcHandle*, Address> export_memory{"cuIpcGetMemHandle"};
  Entry<Address*, IpcHandle, unsigned> open_memory{"cuIpcOpenMemHandle_v2"};
  Entry<Address> close_memory{"cuIpcCloseMemHandle"};

  Entry<Stream*, unsigned> create_stream{"cuStreamCreate"};
  Entry<Stream> synchronize_stream{"cuStreamSynchronize"};
  Entry<Stream, Event, unsigned> wait_event{"cuStreamWaitEvent"};
  Entry<Stream, int*, uint64_t*, void*, void*, size_t*> capture_info{"cuStreamGetCaptureInfo_v2"};
  Entry<Event*, unsigned> create_event{"cuEventCreate"};
  Entry<Event> destroy_event{"cuEventDestroy_v2"};
  Entry<Event, Stream> record_event{"cuEventRecord"};
  Entry<Event> query_event{"cuEventQuery"};
};

// Opens the driver on first use.
const Driver& driver();

// Names another library to open in place of libcuda.so.1: the tests' emulated GPU.
void set_driver_library(std::string path);

// Makes a context current and then restores what was there: autograd's threads may have none.
class ContextScope {
 public:
  explicit ContextScope(Context context) { driver_.push_context(context); }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  ~ContextScope() {
    Context popped = nullptr;
    driver_.pop_context.attempt(&popped);
  }

 private:
  const Driver& driver_ = driver();
};

// Like a ContextScope, for clean-up: does nothing if the driver has shut down.
template <class Action>
void attempt_in(Context context, Action action) {
  if (driver().push_context.attempt(context) != kSuccess) return;
  action();
  driver().pop_context.attempt(&context);
}

// Kept for the life of the process.
Context primary_context(int ordinal);

// The graph capture that a stream of that GPU is part of, or 0.
uint64_t capture_id(int ordinal, Stream stream);

}  // namespace meshccl::cuda
