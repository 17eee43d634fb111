#include "cuda/gpu.h"

#include <map>

#include "base/numbers.h"

namespace meshccl::cuda {
namespace {

GpuFacts facts_of(int ordinal) {
  int handle = 0;
  driver().device_get(&handle, ordinal);
  const auto attribute = [&](int which) {
    int value = 0;
    driver().device_attribute(&value, which, handle);
    return value;
  };
  GpuFacts facts{};
  driver().device_uuid(&facts.uuid, handle);
  driver().device_bus_id(facts.bus_id.data(), count_of(facts.bus_id), handle);
  facts.architecture = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor);
  facts.multiprocessors = attribute(kMultiprocessorCount);

  int has_multicast = 0;
  driver().device_attribute.attempt(&has_multicast, kSupportsMulticast, handle);
  facts.has_multicast = has_multicast != 0;
  return facts;
}

}  // namespace

Gpu& Gpu::get(int ordinal) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu*>;  // outlives every group
  const std::scoped_lock lock(mutex);
  Gpu*& gpu = (*gpus)[ordinal];
  if (gpu == nullptr) {
    const ContextScope scope(primary_context(ordinal));
    const RelaxedScope relaxed;
    gpu = new Gpu(ordinal);
  }
  return *gpu;
}

Gpu::Gpu(int ordinal)
    : ordinal_(ordinal),
      context_(primary_context(ordinal)),
      facts_(facts_of(ordinal)),
      kernels_(facts_.architecture, borrow_stream(false).get()) {}

std::shared_ptr<CUstream_st> Gpu::borrow_stream(bool is_high_priority) {
  const std::scoped_lock lock(mutex_);
  std::vector<Stream>& spare = spare_streams_[is_high_priority ? 1 : 0];
  Stream stream = nullptr;
  if (spare.empty()) {
    const ContextScope scope(context_);
    int least = 0;
    int greatest = 0;
    driver().priority_range(&least, &greatest);
    driver().create_stream(&stream, kStreamNonBlocking, is_high_priority ? greatest : 0);
  } else {
    stream = spare.back();
    spare.pop_back();
  }
  return {stream, [this, &spare](Stream returned) {
            const std::scoped_lock returning(mutex_);
            spare.push_back(returned);
          }};
}

}  // namespace meshccl::cuda
