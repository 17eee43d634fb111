// torch's side of the emulated GPU: a PrivateUse1 device with an allocator, streams and events.
// Copies on the device are queued on the current stream. Any other operation waits for that
// stream alone and then runs on the CPU, so a missing wait between streams shows as a wrong value.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <set>
#include <thread>

#include "device_memory.h"
#include "streams.h"

namespace emulator {
namespace {

const c10::Device kDevice(c10::kPrivateUse1, 0);  // NOLINT(bugprone-throwing-static-initialization)

// A stream's id is its handle, so that 0 is the default stream.
thread_local CUstream_st* current_handle = nullptr;

c10::Stream wrap(CUstream_st* handle) {
  return c10::Stream(c10::Stream::UNSAFE, kDevice, reinterpret_cast<c10::StreamId>(handle));
}

CUstream_st* handle_of(const c10::Stream& stream) {
  return reinterpret_cast<CUstream_st*>(stream.id());  // NOLINT(performance-no-int-to-ptr)
}

CUstream_st& queue_of(const c10::Stream& stream) {
  return CUstream_st::of(handle_of(stream));
}

CUstream_st& current_queue() {
  return CUstream_st::of(current_handle);
}

// As with the caching allocator, freed memory is gone once its own stream, and those that it was
// recorded on, have come that far.
struct Allocation {
  explicit Allocation(size_t bytes)
      : host(c10::GetDefaultCPUAllocator()->allocate(bytes)), device(map(host.get(), bytes)) {
    std::memset(host.get(), 0xab, bytes);
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { std::memset(host.get(), 0xab, unmap(device)); }

  static void release(void* context) {
    const std::shared_ptr<Allocation> allocation(static_cast<Allocation*>(context));
    for (CUstream_st* stream : allocation->streams) stream->enqueue([allocation] {});
  }

  c10::DataPtr host;
  void* device;
  std::mutex mutex;
  std::set<CUstream_st*> streams{&current_queue()};
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) return {nullptr, kDevice};
    auto* allocation = new Allocation(bytes);
    return {allocation->device, allocation, Allocation::release, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    current_queue().enqueue([=] { std::memcpy(on_host(to), on_host(from), bytes); });
  }
};

Allocator allocator;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    CUstream_st::synchronize_all();
  }

  c10::Stream getStream(c10::Device /*device*/) const override { return wrap(current_handle); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return wrap(nullptr); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return wrap(CUstream_st::create());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool /*is_urgent*/) const override {
    static const std::array pool{CUstream_st::create(), CUstream_st::create(),
                                 CUstream_st::create()};
    static std::atomic<size_t> next = 0;
    return wrap(pool[next++ % pool.size()]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return wrap(std::exchange(current_handle, handle_of(stream)));
  }
  void* getStreamNativeHandle(c10::Stream stream) const override { return handle_of(stream); }
  bool queryStream(const c10::Stream& stream) const override {
    return queue_of(stream).has_reached(queue_of(stream).enqueued());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    queue_of(stream).synchronize();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new CUevent_st;
    static_cast<CUevent_st*>(*event)->record(queue_of(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) static_cast<CUevent_st*>(event)->block(queue_of(stream));
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<CUevent_st*>(event)->query();
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) static_cast<CUevent_st*>(event)->synchronize();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<CUevent_st*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    auto* allocation = data.cast_context<Allocation>(Allocation::release);
    if (allocation == nullptr) return;
    const std::scoped_lock lock(allocation->mutex);
    allocation->streams.insert(&queue_of(stream));
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetDefaultCPUAllocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr fresh = allocator.allocate(bytes);
    const size_t kept = std::min(bytes, storage.nbytes());
    if (kept > 0) allocator.copy_data(fresh.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(bytes);
  }
};

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pin*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pin*/) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

// Holds no reference: like a kernel, a queued copy does not keep its memory alive.
at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  at::Tensor view = at::from_blob(on_host(tensor.const_data_ptr()), tensor.sizes(),
                                  tensor.strides(), at::TensorOptions(tensor.scalar_type()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool /*non_blocking*/) {
  if (target.numel() == 0) return target;
  const auto copy = [from = host_view(source), to = host_view(target)] {
    const c10::InferenceMode below_autograd;
    to.copy_(from);
  };
  if (source.is_cpu() || target.is_cpu()) {
    current_queue().synchronize();
    copy();
  } else {
    current_queue().enqueue(copy);
  }
  return target;
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t bytes = at::detail::computeStorageNbytes(size, tensor.strides(), tensor.itemsize(),
                                                        tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): torch's signature
}

at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& target) {
  return copy_from(source, resize(target, source.sizes(), std::nullopt), false);
}

void record_stream(at::Tensor& tensor, at::Stream stream) {
  Guard().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// Called from Python through ctypes.
extern "C" void emulator_install() {
  c10::SetAllocator(kDevice.type(), &allocator);
  static auto* const guard = new Guard;  // torch uses both until the process ends
  static auto* const hooks = new Hooks;
  c10::impl::registerDeviceGuard(kDevice.type(), guard);
  at::RegisterPrivateUse1HooksInterface(hooks);
}

extern "C" void emulator_stall_current_stream(int milliseconds) {
  current_queue().enqueue(
      [=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); });
}

}  // namespace emulator
