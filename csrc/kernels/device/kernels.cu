// The entry points: meshccl_<protocol>_<dtype>. Calls that only move data use uint8.
#include "kernels/device/interpreter.cuh"

using meshccl::device::Bulk;
using meshccl::device::Interpreter;
using meshccl::device::Small;

#define MESHCCL_KERNELS_FOR(dtype, Element)                        \
  MESHCCL_KERNEL(meshccl_small_##dtype, meshccl::device::Launch) { \
    Interpreter<Small, Element>(arguments).run();                  \
  }                                                                \
  MESHCCL_KERNEL(meshccl_bulk_##dtype, meshccl::device::Launch) {  \
    Interpreter<Bulk, Element>(arguments).run();                   \
  }

MESHCCL_KERNELS_FOR(int8, signed char)
MESHCCL_KERNELS_FOR(uint8, unsigned char)
MESHCCL_KERNELS_FOR(int16, short)
MESHCCL_KERNELS_FOR(uint16, unsigned short)
MESHCCL_KERNELS_FOR(int32, int)
MESHCCL_KERNELS_FOR(uint32, unsigned int)
MESHCCL_KERNELS_FOR(int64, long long)
MESHCCL_KERNELS_FOR(uint64, unsigned long long)
MESHCCL_KERNELS_FOR(float16, meshccl::Float16)
MESHCCL_KERNELS_FOR(bfloat16, meshccl::BFloat16)
MESHCCL_KERNELS_FOR(float32, float)
MESHCCL_KERNELS_FOR(float64, double)
