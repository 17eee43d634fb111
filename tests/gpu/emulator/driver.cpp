// The driver calls that meshccl makes, for one small GPU in each process. Allocations are memfds,
// and an IPC handle names one. Errors, and which calls block, follow what an H200's driver did.
#include "cuda/driver.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <set>

#include "device_memory.h"
#include "fibers.h"
#include "kernels/device/launch.h"
#include "streams.h"

using namespace meshccl::cuda;
using meshccl::device::Launch;

struct CUctx_st {};

namespace {

constexpr Result kInvalidValue = 1;
constexpr Result kOutOfMemory = 2;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidContext = 201;
constexpr Result kPeerAccessUnsupported = 217;
constexpr Result kFileNotFound = 301;
constexpr Result kNotFound = 500;

// Small, for speed, unless EMULATED_GPU_FULL_SIZE is set.
bool is_full_size() {
  return std::getenv("EMULATED_GPU_FULL_SIZE") != nullptr;
}

unsigned most_threads() {
  return is_full_size() ? 512 : 32;
}

struct Export {
  pid_t process;
  int descriptor;
  size_t bytes;
};

CUctx_st the_context;
thread_local int context_depth = 0;

std::mutex mutex;
std::map<Address, Export> allocations;
std::set<Function> launched_before;

// Faults on request: EMULATED_GPU_FAULT=no_peer_access or out_of_memory.
bool has_fault(std::string_view name) {
  const char* fault = std::getenv("EMULATED_GPU_FAULT");
  return fault != nullptr && name == fault;
}

void* pointer(Address address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Address map_file(int descriptor, size_t bytes) {
  void* host = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (host == MAP_FAILED) emulator::crash("mmap failed");
  return reinterpret_cast<Address>(emulator::map(host, bytes));
}

Result unmap_file(Address address) {
  const size_t bytes = emulator::unmap(pointer(address));
  if (bytes == 0) return kInvalidValue;
  munmap(emulator::on_host(pointer(address)), bytes);
  return kSuccess;
}

template <class Body>
Result in_context(Body body) {
  if (context_depth == 0) return kInvalidContext;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return kSuccess;
  } else {
    return body();
  }
}

}  // namespace

extern "C" {

Result cuGetErrorString(Result result, const char** text) {
  *text = "emulated driver error";
  if (result == kOutOfMemory) *text = "out of memory";
  if (result == kPeerAccessUnsupported) *text = "peer access is not supported";
  return kSuccess;
}

Result cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 ? kSuccess : kInvalidDevice;
}

Result cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  *value = is_full_size() ? 132 : 12;
  return attribute == kMultiprocessorCount ? kSuccess : kInvalidValue;
}

Result cuDevicePrimaryCtxRetain(Context* context, int /*device*/) {
  *context = &the_context;
  return kSuccess;
}

Result cuCtxPushCurrent_v2(Context context) {
  if (context != &the_context) return kInvalidContext;
  ++context_depth;
  return kSuccess;
}

Result cuCtxPopCurrent_v2(Context* context) {
  return in_context([&] {
    *context = &the_context;
    --context_depth;
  });
}

Result cuCtxSynchronize() {
  return in_context(CUstream_st::synchronize_all);
}

// The kernels are compiled into this library, so that is the module.
Result cuModuleLoad(Module* module, const char* path) {
  return in_context([&] {
    CUstream_st::synchronize_all();
    *module = static_cast<Module>(dlopen(path, RTLD_NOW));
    return *module != nullptr ? kSuccess : kFileNotFound;
  });
}

Result cuModuleGetFunction(Function* function, Module module, const char* name) {
  *function = static_cast<Function>(dlsym(module, name));
  return *function != nullptr ? kSuccess : kNotFound;
}

Result cuFuncGetAttribute(int* value, int attribute, Function /*function*/) {
  *value = static_cast<int>(most_threads());
  return attribute == kMaxThreadsPerBlock ? kSuccess : kInvalidValue;
}

Result cuLaunchKernel(Function function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      Stream stream, void** arguments, void** extra) {
  const bool is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  const bool fits = blocks > 0 && threads > 0 && threads <= most_threads();
  if (!is_flat || !fits || shared_bytes != 0 || extra != nullptr) return kInvalidValue;
  return in_context([&] {
    std::unique_lock lock(mutex);
    const bool is_first = launched_before.insert(function).second;
    lock.unlock();
    if (is_first) CUstream_st::synchronize_all();  // lazy loading
    const auto kernel = reinterpret_cast<void (*)(const Launch&)>(function);
    CUstream_st::of(stream).enqueue([=, launch = *static_cast<Launch*>(arguments[0])] {
      emulator::run_grid(blocks, threads, [&] { kernel(launch); });
    });
  });
}

Result cuMemAlloc_v2(Address* address, size_t bytes) {
  if (bytes == 0) return kInvalidValue;
  return in_context([&] {
    if (has_fault("out_of_memory")) return kOutOfMemory;
    const int descriptor = memfd_create("emulated-gpu", MFD_CLOEXEC);
    if (ftruncate(descriptor, static_cast<off_t>(bytes)) != 0) return kOutOfMemory;
    *address = map_file(descriptor, bytes);
    std::memset(emulator::on_host(pointer(*address)), 0xab, bytes);  // not zeroed
    const std::scoped_lock lock(mutex);
    allocations[*address] = {getpid(), descriptor, bytes};
    return kSuccess;
  });
}

Result cuMemFree_v2(Address address) {
  return in_context([&] {
    CUstream_st::synchronize_all();
    const std::scoped_lock lock(mutex);
    const auto allocation = allocations.extract(address);
    if (allocation.empty()) return kInvalidValue;
    if (flock(allocation.mapped().descriptor, LOCK_EX | LOCK_NB) != 0) {
      emulator::crash("memory was freed while another process maps it");
    }
    close(allocation.mapped().descriptor);
    return unmap_file(address);
  });
}

Result cuMemsetD8Async(Address address, unsigned char value, size_t bytes, Stream stream) {
  return in_context([&] {
    CUstream_st::of(stream).enqueue(
        [=] { std::memset(emulator::access(pointer(address), bytes, 1), value, bytes); });
  });
}

Result cuMemHostAlloc(void** host, size_t bytes, unsigned flags) {
  return in_context([&] {
    *host = std::memset(std::malloc(bytes), 0xab, bytes);
    if ((flags & kHostAllocDeviceMap) != 0) emulator::map(*host, bytes);
  });
}

Result cuMemFreeHost(void* host) {
  return in_context([&] {
    CUstream_st::synchronize_all();
    emulator::unmap(emulator::on_device(host));
    std::free(host);
  });
}

Result cuMemHostGetDevicePointer_v2(Address* address, void* host, unsigned /*flags*/) {
  return in_context([&] { *address = reinterpret_cast<Address>(emulator::on_device(host)); });
}

Result cuIpcGetMemHandle(IpcHandle* handle, Address address) {
  return in_context([&] {
    const std::scoped_lock lock(mutex);
    if (!allocations.contains(address)) return kInvalidValue;
    std::memcpy(handle, &allocations[address], sizeof(Export));
    return kSuccess;
  });
}

Result cuIpcOpenMemHandle_v2(Address* address, IpcHandle handle, unsigned flags) {
  return in_context([&] {
    Export exported{};
    std::memcpy(&exported, &handle, sizeof exported);
    if (exported.process == getpid()) return kInvalidContext;
    if (flags != kLazyEnablePeerAccess) return kInvalidValue;
    if (has_fault("no_peer_access")) return kPeerAccessUnsupported;
    const std::string path =
        "/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.descriptor);
    const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return kInvalidValue;
    flock(descriptor, LOCK_SH);  // which lasts as long as the mapping
    *address = map_file(descriptor, exported.bytes);
    close(descriptor);
    return kSuccess;
  });
}

Result cuIpcCloseMemHandle(Address address) {
  return in_context([&] { return unmap_file(address); });
}

Result cuStreamCreate(Stream* stream, unsigned /*flags*/) {
  return in_context([&] { *stream = CUstream_st::create(); });
}

Result cuStreamSynchronize(Stream stream) {
  return in_context([&] { CUstream_st::of(stream).synchronize(); });
}

Result cuStreamWaitEvent(Stream stream, Event event, unsigned /*flags*/) {
  return in_context([&] { event->block(CUstream_st::of(stream)); });
}

// Graphs are not emulated.
Result cuStreamGetCaptureInfo_v2(Stream /*stream*/, int* status, uint64_t* /*id*/, void* /*graph*/,
                                 void* /*dependencies*/, size_t* /*dependency_count*/) {
  return in_context([&] { *status = 0; });
}

Result cuEventCreate(Event* event, unsigned /*flags*/) {
  return in_context([&] { *event = new CUevent_st; });
}

Result cuEventDestroy_v2(Event event) {
  delete event;
  return kSuccess;
}

Result cuEventRecord(Event event, Stream stream) {
  return in_context([&] { event->record(CUstream_st::of(stream)); });
}

Result cuEventQuery(Event event) {
  return event->query() ? kSuccess : kNotReady;
}

}  // extern "C"
