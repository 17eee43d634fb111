// How one vector register of each dtype is loaded for arithmetic, and stored again.
//
// For loops.cpp alone. Everything has internal linkage, or the linker could hand one instruction
// set's code to a machine that lacks it.
#pragma once

#if defined(MESHCCL_AVX512) || defined(MESHCCL_AVX2)
#include <immintrin.h>
#elif defined(MESHCCL_NEON)
#include <arm_neon.h>
#endif

#include <cstddef>
#include <limits>
#include <type_traits>

#include "kernels/arithmetic.h"
#include "kernels/minifloat.h"

namespace meshccl {
namespace {

#if defined(MESHCCL_AVX512)
constexpr size_t kVectorBytes = 64;
#elif defined(MESHCCL_AVX2)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif

template <class Element>
using Vector [[gnu::vector_size(kVectorBytes)]] = Element;

using Floats = Vector<float>;
using Words = Vector<u32>;

template <class Value>
Value load_unaligned(const std::byte* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
void store_unaligned(std::byte* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// arithmetic.h says why.
template <class Element>
Vector<Element> with_one_nan(Vector<Element> value) {
  if constexpr (std::is_floating_point_v<Element>) {
    // NOLINTNEXTLINE(misc-redundant-expression)
    return value != value ? std::numeric_limits<Element>::quiet_NaN() : value;
  }
  return value;
}

// The elements of one register in memory: short floats widen to several registers of float32.
template <class Element, int kCount>
struct Wide {
  using Scalar = Element;
  Vector<Element> parts[kCount];
};

template <class Element>
struct Format {
  using Value = Wide<Element, 1>;
  static Value load(const std::byte* from) { return {{load_unaligned<Vector<Element>>(from)}}; }

  static void store(std::byte* to, Value value) {
    store_unaligned(to, with_one_nan<Element>(value.parts[0]));
  }
};

// Even elements go to one register and odd ones to the other, which takes no shuffle.
template <>
struct Format<BFloat16> {
  using Value = Wide<float, 2>;

  static Value load(const std::byte* from) {
    const auto pairs = load_unaligned<Words>(from);
    return {
        {__builtin_bit_cast(Floats, pairs << 16), __builtin_bit_cast(Floats, pairs & 0xffff0000U)}};
  }

  static void store(std::byte* to, Value value) {
    const Words even = round_to_bfloat16(__builtin_bit_cast(Words, value.parts[0]));
    const Words odd = round_to_bfloat16(__builtin_bit_cast(Words, value.parts[1]));
    store_unaligned(to, even >> 16 | odd);
  }
};

#if defined(MESHCCL_AVX512)
// The masked forms, because GCC 12 takes the plain ones to read an uninitialised value.
Floats load_halves(const std::byte* from) {
  return _mm512_maskz_cvtph_ps(0xffff, load_unaligned<__m256i>(from));
}
void store_halves(std::byte* to, Floats value) {
  store_unaligned(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(MESHCCL_AVX2)
Floats load_halves(const std::byte* from) {
  return _mm256_cvtph_ps(load_unaligned<__m128i>(from));
}
void store_halves(std::byte* to, Floats value) {
  store_unaligned(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(MESHCCL_NEON)
Floats load_halves(const std::byte* from) {
  return vcvt_f32_f16(load_unaligned<float16x4_t>(from));
}
void store_halves(std::byte* to, Floats value) {
  store_unaligned(to, vcvt_f16_f32(value));
}
#else
using Halves [[gnu::vector_size(kVectorBytes / 2)]] = u16;

Floats load_halves(const std::byte* from) {
  const Words codes = __builtin_convertvector(load_unaligned<Halves>(from), Words);
  return from_minifloat<Floats>(minifloat_of(DType::float16), codes);
}
void store_halves(std::byte* to, Floats value) {
  const auto codes = to_minifloat<Words>(minifloat_of(DType::float16), value);
  store_unaligned(to, __builtin_convertvector(codes, Halves));
}
#endif

template <>
struct Format<Float16> {
  using Value = Wide<float, 2>;

  static Value load(const std::byte* from) {
    return {{load_halves(from), load_halves(from + kVectorBytes / 2)}};
  }

  static void store(std::byte* to, Value value) {
    store_halves(to, with_one_nan<float>(value.parts[0]));
    store_halves(to + kVectorBytes / 2, with_one_nan<float>(value.parts[1]));
  }
};

template <DType dtype>
struct Float8 {};

// Each byte of a word goes to a register of its own. The conversions are too long to be inlined in
// every loop.
template <DType dtype>
struct Format<Float8<dtype>> {
  static constexpr int kParts = 4;
  using Value = Wide<float, kParts>;

  [[gnu::noinline, gnu::flatten]] static Value load(const std::byte* from) {
    const auto codes = load_unaligned<Words>(from);
    Value value;
    for (int part = 0; part < kParts; ++part) {
      value.parts[part] =
          from_minifloat<Floats>(minifloat_of(dtype), (codes >> (8 * part)) & 0xffU);
    }
    return value;
  }

  [[gnu::noinline, gnu::flatten]] static void store(std::byte* to, const Value& value) {
    Words codes{};
    for (int part = 0; part < kParts; ++part) {
      codes |= to_minifloat<Words>(minifloat_of(dtype), value.parts[part]) << (8 * part);
    }
    store_unaligned(to, codes);
  }
};

}  // namespace
}  // namespace meshccl
