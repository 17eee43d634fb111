"""What the emulated GPU cannot show, read off the real compiler's output."""

import re
import subprocess

import pytest

from meshccl import _build, _loader

NVCC = _build.find_nvcc()
pytestmark = pytest.mark.skipif(NVCC is None, reason="no nvcc")
KERNEL_COUNT = 2 * 12  # protocols and dtypes


def nvcc(*arguments):
    command = [NVCC, *_build.NVCC_FLAGS, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    file = tmp_path_factory.mktemp("kernels") / "kernels.ptx"
    nvcc(f"-arch={_build.OLDEST_PTX}", "-ptx", "-o", file, _build.KERNEL_SOURCE)
    return file


def kernels_in(ptx):
    _, *names_and_bodies = re.split(r"\.entry (\w+)", ptx.read_text())
    kernels = dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))
    assert len(kernels) == KERNEL_COUNT
    return kernels


def test_the_build_made_kernels_for_every_architecture():
    fatbin = _loader._find(_build.kernels_name())
    assert fatbin is not None, "run `make build`"
    known = nvcc("--list-gpu-code").split()
    for architecture in set(_build.GPU_ARCHITECTURES) & set(known):
        assert f"-arch {architecture} ".encode() in fatbin.read_bytes()


def test_flags_have_system_scope_and_only_the_bulk_protocol_pays_for_ordering(ptx):
    for name, body in kernels_in(ptx).items():
        ordered = set(re.findall(r"\b(?:ld|st)\.(?:relaxed|acquire|release|volatile)\.\w+", body))
        expected = {"ld.relaxed.sys", "st.relaxed.sys"}
        if "bulk" in name:
            expected |= {"ld.acquire.sys", "st.release.sys"}
        assert ordered == expected, name
        assert not re.search(
            r"\.nc\.|\batom\.|\bred\.(?!pred)|\btrap\b", body.replace("bar.red", "")
        )


def test_data_moves_in_128_bit_accesses(ptx):
    wide = r"(\.global)?\.(v4\.[ubf]32|v2\.[ubf]64)"
    for name, body in kernels_in(ptx).items():
        assert re.search(rf"\bld{wide}", body), name
        assert re.search(rf"\bst{wide}", body), name


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_no_kernel_spills_or_uses_the_stack(ptx, architecture):
    cubin = ptx.with_suffix(".cubin")
    report = nvcc(f"-arch={architecture}", "-cubin", "-Xptxas=-v", "-o", cubin, ptx)
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert usage == [("0", "0")] * KERNEL_COUNT
