// The tensors of one call: checks them, and hands out their memory as plain regions.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include "schedule/binding.h"

namespace meshccl {

// The device type that the CUDA executor serves. The tests' emulated GPU changes it.
c10::DeviceType& gpu_device_type();

// For our own threads, which start on GPU 0: torch's events would make a context there, of half
// a gigabyte. A guard would not do, as it goes back to that GPU.
void settle_thread_on(c10::Device device);

inline bool can_be_nan(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) || c10::isComplexType(dtype);
}

class CallTensors {
 public:
  using Tensors = c10::SmallVector<at::Tensor, 2>;

  // `call` starts each error message, and must be a static string.
  explicit CallTensors(std::string_view call) : call_(call) {}

  // A tensor that is not plain contiguous memory is staged through a copy that is.
  Region read(const at::Tensor& tensor);
  Region write(const at::Tensor& tensor);
  Region update(const at::Tensor& tensor);

  // A region for each. Any that shares memory with an earlier one is staged, since schedules
  // read blocks back from the output to pass them on.
  std::vector<Region> write_apart(c10::ArrayRef<at::Tensor> tensors);

  // For an input that shares memory with an output.
  Region read_copy(const at::Tensor& tensor);

  // Memory on the tensors' device that lasts as long as they do.
  Region workspace(size_t bytes);

  // Moves staged results into the caller's tensors.
  void finish() const;

  std::string_view call() const { return call_; }
  c10::Device device() const { return device_.value_or(c10::kCPU); }
  std::vector<at::Tensor> outputs() const { return {outputs_.begin(), outputs_.end()}; }

  // A future for the outputs. Completing it records an event on the current stream.
  c10::intrusive_ptr<c10::ivalue::Future> make_future() const;
  void complete(c10::ivalue::Future& future) const;

 private:
  void admit(const at::Tensor& tensor);
  Region output(const at::Tensor& tensor, bool keeps_values);
  Region stage(const at::Tensor& tensor, bool keeps_values);

  std::string_view call_;
  std::optional<c10::Device> device_;
  Tensors inputs_;  // held until the call has ended
  Tensors outputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;  // an output, and its stand-in
};

}  // namespace meshccl
