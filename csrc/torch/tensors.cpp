#include "torch/tensors.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>

#include "base/error.h"

namespace meshccl {
namespace {

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// Collectives are no business of autograd's, and may write to parameters and inference tensors.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

at::Tensor stand_in_for(const at::Tensor& tensor, bool with_values) {
  const BelowAutograd guard;
  at::Tensor plain = at::empty(tensor.sizes(), tensor.options());
  if (with_values) plain.copy_(tensor);
  return plain;
}

}  // namespace

c10::DeviceType& gpu_device_type() {
  static c10::DeviceType type = c10::kCUDA;
  return type;
}

void settle_thread_on(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

void CallTensors::admit(const at::Tensor& tensor) {
  require(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(), call_,
          ": sparse, quantized and nested tensors are not supported; pass a dense one");
  const c10::Device device = tensor.device();
  require(device.is_cpu() || device.type() == gpu_device_type(), call_, ": the tensor is on ",
          device, "; meshccl serves CPU and CUDA tensors");
  require(device == device_.value_or(device), call_, ": one tensor is on ", this->device(),
          " and another on ", device, "; put them on one device");
  device_ = device;
}

Region CallTensors::read(const at::Tensor& tensor) {
  admit(tensor);
  if (!is_plain(tensor)) return read_copy(tensor);
  inputs_.push_back(tensor);
  return {static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())), tensor.nbytes()};
}

Region CallTensors::read_copy(const at::Tensor& tensor) {
  const at::Tensor& copy = inputs_.emplace_back(stand_in_for(tensor, true));
  return {static_cast<std::byte*>(copy.data_ptr()), copy.nbytes()};
}

Region CallTensors::write(const at::Tensor& tensor) {
  return output(tensor, false);
}

std::vector<Region> CallTensors::write_apart(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<Region> regions;
  std::map<const std::byte*, const std::byte*> start_by_end;
  for (const at::Tensor& tensor : tensors) {
    const auto [start, bytes] = regions.emplace_back(write(tensor));
    if (bytes == 0) continue;
    const auto next = start_by_end.upper_bound(start);
    if (next != start_by_end.end() && next->second < start + bytes) {
      regions.back() = stage(tensor, false);
    } else {
      start_by_end.emplace(start + bytes, start);
    }
  }
  return regions;
}

Region CallTensors::update(const at::Tensor& tensor) {
  return output(tensor, true);
}

Region CallTensors::output(const at::Tensor& tensor, bool keeps_values) {
  admit(tensor);
  outputs_.push_back(tensor);
  if (is_plain(tensor)) return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};

  require(at::has_internal_overlap(tensor) != at::MemOverlap::Yes, call_,
          ": several elements of an output share one address, as after expand(); clone it first");
  return stage(tensor, keeps_values);
}

Region CallTensors::stage(const at::Tensor& tensor, bool keeps_values) {
  const at::Tensor& plain = staged_.emplace_back(tensor, stand_in_for(tensor, keeps_values)).second;
  return {static_cast<std::byte*>(plain.data_ptr()), plain.nbytes()};
}

Region CallTensors::workspace(size_t bytes) {
  const BelowAutograd guard;
  const auto options = at::TensorOptions(at::kByte).device(device());
  const at::Tensor& memory =
      inputs_.emplace_back(at::empty({static_cast<int64_t>(bytes)}, options));
  return {static_cast<std::byte*>(memory.data_ptr()), bytes};
}

// Without its device, a future would silently order no streams.
c10::intrusive_ptr<c10::ivalue::Future> CallTensors::make_future() const {
  const std::vector<c10::Device> devices(device().is_cpu() ? 0 : 1, device());
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
}

// It records on the devices of the storages that it is given, and a rank may have no output.
void CallTensors::complete(c10::ivalue::Future& future) const {
  if (device().is_cpu()) return future.markCompleted(outputs());
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  for (const Tensors* tensors : {&inputs_, &outputs_}) {
    for (const at::Tensor& tensor : *tensors)
      storages.push_back(tensor.storage().getWeakStorageImpl());
  }
  future.markCompleted(outputs(), std::move(storages));
}

void CallTensors::finish() const {
  for (const auto& [output, stand_in] : staged_) {
    const BelowAutograd guard;
    output.copy_(stand_in);
  }
}

}  // namespace meshccl
