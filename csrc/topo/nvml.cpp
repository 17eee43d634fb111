#include "topo/nvml.h"

#include "base/error.h"

namespace meshccl::nvml {
namespace {

bool has_link_to_switch(const Api& api, const char* bus_id) {
  Device device = nullptr;
  if (api.device_at.attempt(bus_id, &device) != 0) return false;
  for (unsigned link = 0; link < kMaxLinks; ++link) {
    int type = 0;
    if (api.remote_type.attempt(device, link, &type) == 0 && type == kSwitch) return true;
  }
  return false;
}

}  // namespace

void Api::fail(const char* symbol, int result) {
  throw GroupError(concat(symbol, " failed with error ", result));
}

bool is_on_nvswitch(const char* bus_id) {
  try {
    const Api api;
    api.init();
    const bool is_linked = has_link_to_switch(api, bus_id);
    api.shutdown.attempt();
    return is_linked;
  } catch (const GroupError&) {
    return false;
  }
}

}  // namespace meshccl::nvml
