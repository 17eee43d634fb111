#include "cuda/gpu.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/error.h"

namespace meshccl::cuda {
namespace {

// As kernels.cu spells them, in the order of the enums.
constexpr std::array<const char*, device::kProtocolCount> kProtocolNames{"small", "bulk"};
constexpr std::array<const char*, kDTypeCount> kDTypeNames{
    "int8",  "uint8",  "int16",   "uint16",   "int32",   "uint32",
    "int64", "uint64", "float16", "bfloat16", "float32", "float64"};

std::string& kernel_file() {
  static std::string path;
  return path;
}

}  // namespace

void set_kernel_file(std::string path) {
  kernel_file() = std::move(path);
}

bool has_kernel_file() {
  return !kernel_file().empty();
}

const Gpu& Gpu::get(int ordinal) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu>;  // outlives every group
  const std::scoped_lock lock(mutex);
  if (!gpus->contains(ordinal)) gpus->emplace(ordinal, Gpu(ordinal));
  return gpus->at(ordinal);
}

Gpu::Gpu(int ordinal) : ordinal_(ordinal), context_(primary_context(ordinal)) {
  int handle = 0;
  driver().device_get(&handle, ordinal);
  driver().device_attribute(&multiprocessors_, kMultiprocessorCount, handle);

  const ContextScope scope(context_);
  driver().create_stream(&setup_stream_, kStreamNonBlocking, 0);
  Module module = nullptr;
  try {
    driver().load_module(&module, kernel_file().c_str());
  } catch (const GroupError& error) {
    throw GroupError(concat(
        error.what(),
        ". The kernels need sm_75 or newer, and a driver for the "
        "CUDA version of the nvcc that built them; to build them again with another nvcc, delete ",
        kernel_file()));
  }
  for (int protocol = 0; protocol < device::kProtocolCount; ++protocol) {
    for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
      Kernel& kernel = kernels_[protocol][dtype];
      const std::string name =
          concat("meshccl_", kProtocolNames[protocol], "_", kDTypeNames[dtype]);
      driver().get_function(&kernel.function, module, name.c_str());
      driver().function_attribute(&kernel.threads, kMaxThreadsPerBlock, kernel.function);
      kernel.threads = std::min(kernel.threads, device::kMaxThreads);

      device::Launch idle{};  // no ranks and no passes
      idle.reduction.dtype = static_cast<DType>(dtype);
      idle.program.lane_count = 1;
      launch(static_cast<device::Protocol>(protocol), idle, 1, setup_stream_);
    }
  }
  driver().synchronize_stream(setup_stream_);
}

void Gpu::launch(device::Protocol protocol, const device::Launch& launch, unsigned tracks,
                 Stream stream) const {
  const auto& [function, threads] =
      kernels_[static_cast<int>(protocol)][static_cast<int>(launch.reduction.dtype)];
  void* arguments[] = {const_cast<device::Launch*>(&launch)};
  driver().launch(function, tracks, 1, 1, threads, 1, 1, 0, stream, arguments, nullptr);
}

void Gpu::zero_now(Address address, size_t bytes) const {
  driver().fill_async(address, 0, bytes, setup_stream_);
  driver().synchronize_stream(setup_stream_);
}

}  // namespace meshccl::cuda
