#include "torch/reductions.h"

#include <array>

#include "base/error.h"
#include "torch/gpu_streams.h"

namespace meshccl {
namespace {

using TorchOp = c10d::ReduceOp;

struct Operation {
  std::string_view name;
  ReduceOp op;
};

// In the order of torch's RedOpType.
constexpr std::array<Operation, 9> kOperations{{
    {"SUM", ReduceOp::sum},
    {"AVG", ReduceOp::sum},
    {"PRODUCT", ReduceOp::product},
    {"MIN", ReduceOp::min},
    {"MAX", ReduceOp::max},
    {"BAND", ReduceOp::bit_and},
    {"BOR", ReduceOp::bit_or},
    {"BXOR", ReduceOp::bit_xor},
    {"PREMUL_SUM", ReduceOp::sum},
}};
static_assert(TorchOp::AVG == 1 && TorchOp::MAX == 4 && TorchOp::PREMUL_SUM == 8);

// In the order of DType.
constexpr std::array<at::ScalarType, kDTypeCount> kScalarTypes{
    at::kChar, at::kByte,   at::kShort, at::kUInt16,   at::kInt,   at::kUInt32,
    at::kLong, at::kUInt64, at::kHalf,  at::kBFloat16, at::kFloat, at::kDouble};

// On bytes that are 0 or 1, the maximum is OR and the minimum is AND.
ReduceOp on_bool(ReduceOp op) {
  return op == ReduceOp::sum ? ReduceOp::max : op;
}

double premul_factor(const TorchOp& op) {
  const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  require(given != nullptr,
          "PREMUL_SUM has no factor; make it with dist.ReduceOp.PREMUL_SUM(factor)");
  const at::Tensor& factor = given->tensor_factor;
  if (!factor.defined()) return given->double_factor;
  require(factor.is_cpu() || !current_place(factor.device()).is_captured(),
          "PREMUL_SUM reads its factor back from the GPU, which a CUDA graph cannot replay; pass a "
          "number");
  return factor.item<double>();
}

}  // namespace

void set_reduction(Call& call, at::ScalarType dtype, const TorchOp& op, int ranks) {
  require(op.op_ < kOperations.size(), name_of(call.collective), ": unknown reduction");
  const Operation& operation = kOperations[op.op_];
  const auto expect = [&](bool holds, std::string_view advice) {
    require(holds, name_of(call.collective), ": cannot reduce ", call.dtype_name, " by ",
            operation.name, "; ", advice);
  };

  const bool is_bool = dtype == at::kBool;
  if (c10::isComplexType(dtype)) {
    expect(operation.op == ReduceOp::sum, "complex numbers take SUM, AVG and PREMUL_SUM");
    dtype = c10::toRealValueType(dtype);
  }
  const auto* found = std::ranges::find(kScalarTypes, is_bool ? at::kByte : dtype);
  expect(found != kScalarTypes.end(), "convert the tensor to a wider dtype");

  call.op_name = operation.name;
  call.reduction.dtype = static_cast<DType>(found - kScalarTypes.begin());
  call.reduction.op = is_bool ? on_bool(operation.op) : operation.op;
  const bool is_real = is_floating(call.reduction.dtype);
  expect(!is_real || operation.op < ReduceOp::bit_and, "bitwise reductions are for integers");

  if (op.op_ == TorchOp::AVG) {
    expect(!is_bool, "convert the tensor to a number first");
    make_average(call, ranks);
  } else if (op.op_ == TorchOp::PREMUL_SUM) {
    expect(is_real, "it is for floating-point tensors");
    call.premultiplies = true;
    call.reduction.factor = premul_factor(op);
  }
}

}  // namespace meshccl
