"""What the emulated GPU cannot show, read off the real compiler's output."""

import re
import subprocess

import pytest

from meshccl import _build, _loader
from support.build import nvidia_file

NVCC = _build.find_nvcc()
pytestmark = pytest.mark.skipif(NVCC is None, reason="no nvcc")
KERNEL_COUNT = 3 * 12 + 4  # two protocols and a fold for each dtype, and those around NCCL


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
    fatbin = _loader.find_built(_build.kernels_name())
    assert fatbin is not None, "run `make build`"
    known = nvcc("--list-gpu-code").split()
    for architecture in set(_build.GPU_ARCHITECTURES) & set(known):
        assert f"-arch {architecture} ".encode() in fatbin.read_bytes()


def accesses_to_flags(name):
    relaxed = {"ld.relaxed.sys", "st.relaxed.sys"}
    by_family = {
        "small": {*relaxed, "atom.relaxed.gpu"},  # which takes the rank's own counters
        "bulk": {*relaxed, "atom.relaxed.gpu", "ld.acquire.sys", "st.release.sys"},
        "enter": {"st.relaxed.sys", "atom.relaxed.gpu"},
        "exit": relaxed,
        "check": {"st.relaxed.sys"},
    }
    return by_family.get(name.split("_")[1], set())


def test_flags_have_system_scope_and_only_the_bulk_protocol_pays_for_ordering(ptx):
    ordered = r"\b(?:(?:ld|st)\.(?:relaxed|acquire|release|volatile)|atom\.\w+)\.\w+"
    for name, body in kernels_in(ptx).items():
        assert set(re.findall(ordered, body)) == accesses_to_flags(name), name
        assert not re.search(r"\.nc\.|\bred\.(?!pred)|\btrap\b", body.replace("bar.red", "")), name


@pytest.fixture(scope="module", params=["sm_75", "sm_90"])
def cubin(request, ptx):
    """The file, and what ptxas said of it."""
    file = ptx.with_name(f"{request.param}.cubin")
    return file, nvcc(f"-arch={request.param}", "-cubin", "-Xptxas=-v", "-o", file, ptx)


def test_no_kernel_spills_or_uses_the_stack(cubin):
    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", cubin[1])
    assert usage == [("0", "0")] * KERNEL_COUNT


def test_the_machine_code_moves_bulk_data_in_128_bit_accesses(cubin):
    listing = _build.run_tool([nvidia_file("bin/nvdisasm"), "--print-code", cubin[0]])
    _, *names_and_bodies = re.split(r"\.section\s+\.text\.(\w+)", listing)
    kernels = dict(zip(names_and_bodies[::2], names_and_bodies[1::2], strict=True))
    assert len(kernels) == KERNEL_COUNT
    for name, body in kernels.items():
        if re.match("meshccl_(bulk|fold)", name):
            # Four at a time, so that their latencies overlap.
            assert len(re.findall(r"\bLDG?\.E\.128", body)) >= 4, name
            assert len(re.findall(r"\bSTG?\.E\.128", body)) >= 4, name
