// float16 conversion in integer arithmetic, for machines that have no instruction for it.
// `Word` and `Float` are uint32 and float, or vectors of them; a half is a Word's low 16 bits.
#pragma once

namespace meshccl {

constexpr unsigned kExponentGap = (127U - 15U) << 23;  // between the two biases
constexpr unsigned kSmallestNormalHalf = 113U << 23;   // 2^-14, as float32 bits

template <class Float, class Word>
static Float float16_to_float(Word half) {
  const Word magnitude = (half & 0x7fffU) << 13;
  // Read as 2^-14 plus the fraction, so that no float32 subnormal comes up to be flushed.
  const Float subnormal = __builtin_bit_cast(Float, magnitude + kSmallestNormalHalf) - 0x1p-14F;
  const Word exponent = half & 0x7c00U;
  Word bits = exponent == 0U ? __builtin_bit_cast(Word, subnormal) : magnitude + kExponentGap;
  bits = exponent == 0x7c00U ? magnitude | 0x7f800000U : bits;
  return __builtin_bit_cast(Float, bits | (half & 0x8000U) << 16);
}

template <class Word, class Float>
static Word float_to_float16(Float value) {
  const Word bits = __builtin_bit_cast(Word, value);
  const Word magnitude = bits & 0x7fffffffU;
  const Word normal = (magnitude - kExponentGap + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  // The last place of 0.5 is that of a subnormal half, so adding it does the rounding.
  const Word subnormal =
      __builtin_bit_cast(Word, __builtin_bit_cast(Float, magnitude) + 0.5F) - 0x3f000000U;
  const Word infinity = Word{} + 0x7c00U;
  Word half = magnitude < kSmallestNormalHalf ? subnormal : normal;
  half = magnitude >= 0x47800000U ? infinity : half;
  half = magnitude > 0x7f800000U ? infinity | 0x200U : half;
  return half | ((bits >> 16) & 0x8000U);
}

}  // namespace meshccl
