// One GPU as this process sees it: its context, and our kernels loaded into it.
#pragma once

#include <array>

#include "cuda/driver.h"
#include "kernels/device/launch.h"

namespace meshccl::cuda {

// Where the compiled kernels are. Until it is set, CUDA tensors are refused.
void set_kernel_file(std::string path);
bool has_kernel_file();

class Gpu {
 public:
  // Made once and kept. Loading a module, or a kernel's first launch, waits for every running
  // kernel, so doing it while another group's kernel spins could deadlock two ranks.
  static const Gpu& get(int ordinal);

  int ordinal() const { return ordinal_; }
  Context context() const { return context_; }
  int multiprocessors() const { return multiprocessors_; }

  // These need the context to be current.
  void launch(device::Protocol protocol, const device::Launch& launch, unsigned tracks,
              Stream stream) const;
  void zero_now(Address address, size_t bytes) const;

 private:
  struct Kernel {
    Function function = nullptr;
    int threads = 0;
  };

  explicit Gpu(int ordinal);

  int ordinal_;
  Context context_;
  Stream setup_stream_ = nullptr;  // so that set-up waits for none of the user's work
  int multiprocessors_ = 0;
  std::array<std::array<Kernel, kDTypeCount>, device::kProtocolCount> kernels_;
};

}  // namespace meshccl::cuda
