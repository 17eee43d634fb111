#include "nccl/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/minifloat.h"
#include "nccl/failure.h"

namespace emulator::nccl {
namespace {

using namespace meshccl::nccl;

// A format is how an element is stored, and the type that it is computed in.
template <class Number>
struct Plain {
  using Stored = Number;
  static Number widen(Number value) { return value; }
  static Number narrow(Number value) { return value; }
};

struct Half {
  using Stored = uint16_t;
  static constexpr auto kFormat = meshccl::minifloat_of(meshccl::DType::float16);
  static float widen(uint16_t bits) {
    return meshccl::from_minifloat<float>(kFormat, uint32_t{bits});
  }
  static uint16_t narrow(float value) { return meshccl::to_minifloat<uint32_t>(kFormat, value); }
};

struct BrainHalf {
  using Stored = uint16_t;
  static float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float value) {
    if (std::isnan(value)) return 0x7fff;
    const auto bits = std::bit_cast<uint32_t>(value);
    return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
};

template <class Action>
auto with_format(DataType type, Action action) {
  switch (type) {
    case kInt8:
      return action(Plain<int8_t>());
    case kUint8:
      return action(Plain<uint8_t>());
    case kInt32:
      return action(Plain<int32_t>());
    case kUint32:
      return action(Plain<uint32_t>());
    case kInt64:
      return action(Plain<int64_t>());
    case kUint64:
      return action(Plain<uint64_t>());
    case kFloat16:
      return action(Half());
    case kFloat32:
      return action(Plain<float>());
    case kFloat64:
      return action(Plain<double>());
    case kBfloat16:
      return action(BrainHalf());
  }
  throw Failure(kInvalidArgument, "invalid type");
}

template <class Number>
Number combine(Operation operation, Number left, Number right) {
  if (operation == kSum || operation == kAverage) return left + right;
  if (operation == kProduct) return left * right;
  if constexpr (std::is_floating_point_v<Number>) {
    return operation == kMax ? std::fmax(left, right) : std::fmin(left, right);
  } else {
    return operation == kMax ? std::max(left, right) : std::min(left, right);
  }
}

// An average scales floats before it adds them, and divides integers afterwards.
template <class Format, class Stored = typename Format::Stored>
Stored reduce_element(const Stored* first, size_t stride, int ranks, Operation operation) {
  using Number = decltype(Format::widen(*first));
  constexpr bool kIsFloat = std::is_floating_point_v<Number>;
  const auto rounded = [](Number value) { return Format::widen(Format::narrow(value)); };
  const auto input_of = [&](int rank) -> Number {
    const Number value = Format::widen(first[rank * stride]);
    if (!kIsFloat || operation != kAverage) return value;
    return rounded(value * rounded(Number{1} / static_cast<Number>(ranks)));
  };

  // NCCL promises no order, so this is not the one that a test would assume.
  Number result = input_of(ranks - 1);
  for (int rank = ranks - 2; rank >= 0; --rank) {
    result = rounded(combine(operation, result, input_of(rank)));
  }
  if (!kIsFloat && operation == kAverage) result /= static_cast<Number>(ranks);
  return Format::narrow(result);
}

}  // namespace

size_t bytes_of(DataType type) {
  return with_format(type, []<class Format>(Format) { return sizeof(typename Format::Stored); });
}

void reduce(void* output, const void* inputs, size_t count, int ranks, DataType type,
            Operation operation) {
  with_format(type, [&]<class Format>(Format) {
    using Stored = typename Format::Stored;
    for (size_t index = 0; index < count; ++index) {
      const Stored* first = static_cast<const Stored*>(inputs) + index;
      static_cast<Stored*>(output)[index] = reduce_element<Format>(first, count, ranks, operation);
    }
  });
}

}  // namespace emulator::nccl
