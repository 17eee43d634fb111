// Packs of 16 bytes: moving them to and from tensors, and reducing the elements in them.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/device/primitives.cuh"

namespace meshccl::device {

// Whether a whole pack is left, and can be moved in units of `Unit`.
template <class Unit>
MESHCCL_DEVICE bool moves_as(const u8* address, u32 bytes_left) {
  return bytes_left >= kPackBytes && reinterpret_cast<u64>(address) % sizeof(Unit) == 0;
}

// Pack `index` of a range of `bytes`. The last pack may be short, and the range unaligned.
MESHCCL_DEVICE Pack load_pack(const u8* range, u32 bytes, u32 index) {
  const u8* from = range + u64{index} * kPackBytes;
  const u32 left = bytes - index * kPackBytes;
  if (moves_as<Pack>(from, left)) return load(reinterpret_cast<const Pack*>(from));
  if (moves_as<u32>(from, left)) {
    const auto* words = reinterpret_cast<const u32*>(from);
    return {{load(words), load(words + 1), load(words + 2), load(words + 3)}};
  }

  u64 low = 0;
  u64 high = 0;
#pragma unroll 1
  for (u32 i = left < kPackBytes ? left : kPackBytes; i > 0; --i) {
    high = high << 8 | low >> 56;
    low = low << 8 | load(from + i - 1);
  }
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}

MESHCCL_DEVICE void store_pack(u8* range, u32 bytes, u32 index, Pack pack) {
  u8* to = range + u64{index} * kPackBytes;
  const u32 left = bytes - index * kPackBytes;
  if (moves_as<Pack>(to, left)) {
    store(reinterpret_cast<Pack*>(to), pack);
    return;
  }
  if (moves_as<u32>(to, left)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) store(reinterpret_cast<u32*>(to) + i, pack.words[i]);
    return;
  }

  u64 low = pack.words[0] | u64{pack.words[1]} << 32;
  u64 high = pack.words[2] | u64{pack.words[3]} << 32;
#pragma unroll 1
  for (u32 i = 0; i < left && i < kPackBytes; ++i) {
    store(to + i, u8(low));
    low = low >> 8 | high << 56;
    high >>= 8;
  }
}

// How an element is stored, and the type that it is reduced in.
template <class Element>
struct Format {
  using Stored = Element;
  using Wide = Element;
  static MESHCCL_DEVICE Wide widen(Stored value) { return value; }
  static MESHCCL_DEVICE Stored narrow(Wide value) { return value; }
};

template <>
struct Format<Float16> {
  using Stored = u16;
  using Wide = float;
  static MESHCCL_DEVICE float widen(u16 value) { return half_to_float(value); }
  static MESHCCL_DEVICE u16 narrow(float value) { return float_to_half(value); }
};

template <>
struct Format<BFloat16> {
  using Stored = u16;
  using Wide = float;
  static MESHCCL_DEVICE float widen(u16 value) { return bits_as<float>(u32{value} << 16); }
  static MESHCCL_DEVICE u16 narrow(float value) {
    return round_to_bfloat16(bits_as<u32>(value)) >> 16;
  }
};

// The running result for the elements of one pack.
template <class Element>
class Total {
 public:
  using Stored = typename Format<Element>::Stored;
  using Wide = typename Format<Element>::Wide;
  static constexpr int kCount = kPackBytes / sizeof(Stored);

  Total() = default;

  MESHCCL_DEVICE explicit Total(Pack pack) {
    const auto stored = bits_as<Elements>(pack);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = Format<Element>::widen(stored.at[i]);
  }

  MESHCCL_DEVICE void fold(ReduceOp op, const Total& term) {
    if (op == ReduceOp::sum) return fold<ReduceOp::sum>(term);
    if (op == ReduceOp::product) return fold<ReduceOp::product>(term);
    if (op == ReduceOp::min) return fold<ReduceOp::min>(term);
    if (op == ReduceOp::max) return fold<ReduceOp::max>(term);
    if constexpr (kIsInteger) {
      if (op == ReduceOp::bit_and) return fold<ReduceOp::bit_and>(term);
      if (op == ReduceOp::bit_or) return fold<ReduceOp::bit_or>(term);
      fold<ReduceOp::bit_xor>(term);
    }
  }

  MESHCCL_DEVICE void multiply(double factor) {
#pragma unroll
    for (Wide& value : values_) value *= Wide(factor);
  }

  MESHCCL_DEVICE void divide(double divisor) {
#pragma unroll
    for (Wide& value : values_) value /= Wide(divisor);
  }

  MESHCCL_DEVICE Pack pack() const {
    Elements stored;
#pragma unroll
    for (int i = 0; i < kCount; ++i) stored.at[i] = Format<Element>::narrow(values_[i]);
    return bits_as<Pack>(stored);
  }

 private:
  static constexpr bool kIsInteger = Wide(0.5) == Wide(0);

  struct Elements {
    Stored at[kCount];
  };

  template <ReduceOp op>
  MESHCCL_DEVICE void fold(const Total& term) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = apply<op>(values_[i], term.values_[i]);
  }

  Wide values_[kCount];
};

}  // namespace meshccl::device
