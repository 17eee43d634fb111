#pragma once

#include <filesystem>

#include "cuda/kernels.h"
#include "cuda/nccl.h"
#include "topo/nvml.h"

namespace meshccl {

// Those that were built beside the running tool.
inline void use_doubles() {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string driver = folder / "libemulated_driver.so";
  substitute_library(cuda::Driver::kName, driver);
  substitute_library(nccl::Api::kName, folder / "libemulated_nccl.so");
  substitute_library(nvml::Api::kName, folder / "libemulated_nvml.so");
  cuda::set_kernel_finder([driver](int /*architecture*/, int /*attempt*/) { return driver; });
}

}  // namespace meshccl
