// NVML, which comes with the driver. tests/gpu/abi.cpp holds these declarations against nvml.h.
#pragma once

#include "base/library.h"

struct nvmlDevice_st;  // NVML's own name

namespace meshccl::nvml {

using Device = nvmlDevice_st*;

constexpr unsigned kMaxLinks = 18;
constexpr int kSwitch = 2;  // what is at the far end of a link

struct Api {
  static constexpr const char* kName = "libnvidia-ml.so.1";
  [[noreturn]] static void fail(const char* symbol, int result);

  template <class... Arguments>
  using Entry = LibraryFunction<Api, Arguments...>;

  Entry<> init{"nvmlInit_v2"};
  Entry<> shutdown{"nvmlShutdown"};
  Entry<const char*, Device*> device_at{"nvmlDeviceGetHandleByPciBusId_v2"};
  Entry<Device, unsigned, int*> remote_type{"nvmlDeviceGetNvLinkRemoteDeviceType"};
};

// Whether one of the GPU's links leads to an NVSwitch. False where NVML cannot say, as in some
// virtual machines.
bool is_on_nvswitch(const char* bus_id);

}  // namespace meshccl::nvml
