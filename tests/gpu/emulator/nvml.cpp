// NVML, for a machine that has every emulated GPU. As in a virtual machine, it knows nothing of
// their links, unless EMULATED_GPU_NVSWITCH=nvml.
#include "topo/nvml.h"

#include <atomic>
#include <cstdio>

#include "environment.h"

using namespace meshccl::nvml;

// The GPUs are all alike.
struct nvmlDevice_st {};

namespace {

constexpr int kSuccess = 0;
constexpr int kUninitialized = 1;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;

struct PciInfo {
  char short_bus_id[16];
  unsigned domain;
  unsigned bus;
  unsigned device;
  unsigned product;
  unsigned subsystem;
  char bus_id[32];
};

// A switch is not on the GPU's PCI bus.
constexpr PciInfo kSwitchInfo{"FFFF:FF:FF.0", 0xffff, 0xff, 0xff, 0, 0, "0000FFFF:FF:FF.0"};

nvmlDevice_st any_gpu;
std::atomic<int> users = 0;

template <class Value>
int answer_for_link(Device device, unsigned link, Value* answer, const Value& value) {
  if (users == 0) return kUninitialized;
  if (device != &any_gpu || link >= kMaxLinks || answer == nullptr) return kInvalidArgument;
  if (!emulator::shows_nvswitch_by("nvml")) return kNotSupported;
  *answer = value;
  return kSuccess;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  ++users;
  return kSuccess;
}

int nvmlShutdown() {
  int before = users;
  while (before > 0 && !users.compare_exchange_weak(before, before - 1)) {
  }
  return before > 0 ? kSuccess : kUninitialized;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, Device* device) {
  if (users == 0) return kUninitialized;
  if (bus_id == nullptr || device == nullptr) return kInvalidArgument;
  unsigned slot = 0;
  unsigned function = 0;
  // NOLINTBEGIN(bugprone-unchecked-string-to-number-conversion): NVML documents these formats
  const bool is_well_formed = std::sscanf(bus_id, "%*x:%*x:%x.%x", &slot, &function) >= 1 ||
                              std::sscanf(bus_id, "%*x:%x.%x", &slot, &function) == 2;
  // NOLINTEND(bugprone-unchecked-string-to-number-conversion)
  if (!is_well_formed) return kInvalidArgument;
  if (slot != 0 || function != 0) return kNotFound;  // each GPU is alone on its bus
  *device = &any_gpu;
  return kSuccess;
}

int nvmlDeviceGetNvLinkState(Device device, unsigned link, int* is_active) {
  return answer_for_link(device, link, is_active, 1);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Device device, unsigned link, int* type) {
  return answer_for_link(device, link, type, kSwitch);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device device, unsigned link, PciInfo* info) {
  return answer_for_link(device, link, info, kSwitchInfo);
}

}  // extern "C"
