"""Each instruction set's loops against torch. NEON runs under qemu on other machines."""

import platform
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import build
from support.reference import assert_same, reduced

# In the order of csrc/kernels/reduction.h.
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES = [getattr(torch, name) for name in [*INTEGERS, "half", "bfloat16", "float", "double"]]
OPS = ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]


def instruction_sets(command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@pytest.fixture(scope="module", params=["portable", "avx2", "avx512", "neon"])
def fold(request):
    command = [build.built("fold_tool")]
    if request.param == "neon" and platform.machine() != "aarch64":
        command = build.fold_tool_for_arm()
        if command is None:
            pytest.skip("needs aarch64-linux-gnu-g++ and qemu-aarch64")
    if request.param not in instruction_sets(command):
        pytest.skip(f"this machine cannot run {request.param}")

    def run(sources, op, factor=1.0, divisor=1.0):
        first = sources[0]
        fields = [DTYPES.index(first.dtype), OPS.index(op), len(sources), first.nbytes]
        tool.stdin.write(" ".join(map(str, [*fields, factor, divisor])).encode() + b"\n")
        tool.stdin.write(torch.cat(sources).view(torch.uint8).numpy().tobytes())
        tool.stdin.flush()
        answer = torch.frombuffer(bytearray(tool.stdout.read(2 * first.nbytes)), dtype=torch.uint8)
        in_place, apart = answer.chunk(2)
        assert torch.equal(in_place, apart)
        return apart.clone().view(first.dtype)

    pipe = subprocess.PIPE
    with subprocess.Popen([*command, request.param], stdin=pipe, stdout=pipe) as tool:
        yield run


def random_bits(count, dtype, seed):
    """So floats include NaN, infinities and subnormals."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(0, 256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8)
    return bits.view(dtype)


def expected(sources, op):
    """16-bit floats are reduced in float32 and rounded once. Integers wrap."""
    dtype = sources[0].dtype
    if dtype == torch.uint64 and op in ("MIN", "MAX"):
        flipped = [source.view(torch.int64) ^ -(1 << 63) for source in sources]
        return (reduced(flipped, op) ^ -(1 << 63)).view(dtype)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.int64
    return reduced([source.to(wide) for source in sources], op).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(count=st.integers(1, 700), source_count=st.integers(2, 5), seed=st.integers(0, 1000))
def test_every_operation_matches_torch(fold, dtype, count, source_count, seed):
    sources = [random_bits(count, dtype, seed + index) for index in range(source_count)]
    for op in OPS[:4] if dtype.is_floating_point else OPS:
        assert_same(fold(sources, op), expected(sources, op), op)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_converts_and_rounds_as_in_torch(fold, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).to(torch.int16).view(dtype)
    for other in (torch.zeros_like(every), every.roll(1), every.roll(1500), every.flip(0)):
        assert_same(fold([every, other], "SUM"), expected([every, other], "SUM"))
    assert_same(fold([every], "SUM", factor=0.375), (every.float() * 0.375).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_an_average_is_divided_before_it_is_rounded(fold, dtype):
    sources = [torch.linspace(50000, 65000, 301).to(dtype).roll(shift) for shift in range(3)]
    wide = torch.promote_types(dtype, torch.float32)
    total = reduced([source.to(wide) for source in sources])
    assert_same(fold(sources, "SUM", divisor=3), (total / torch.full_like(total, 3)).to(dtype))


def test_an_integer_average_rounds_towards_zero_even_for_many_ranks(fold):
    values = torch.tensor([-128, -7, 7, 127], dtype=torch.int8)
    assert fold([values], "SUM", divisor=2).tolist() == [-64, -3, 3, 63]
    assert fold([values], "SUM", divisor=256).tolist() == [0, 0, 0, 0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 feature flags")
def test_the_widest_instruction_set_of_this_machine_comes_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = ["avx512"] * ({"avx512f", "avx512bw", "avx512dq"} <= flags)
    wanted += ["avx2"] * ("avx2" in flags) + ["portable"]
    assert instruction_sets([build.built("fold_tool")]) == wanted
