"""Our declarations of NVIDIA's libraries match NVIDIA's headers."""

import os
import re
import sysconfig
from pathlib import Path

import pytest

from meshccl import _build

CHECKS = Path(__file__).with_name("abi.cpp")

# Ours, and what checking it needs of NVIDIA's.
HEADERS = {
    "driver": ("cuda/driver.h", ["cuda.h"]),
    "nccl": ("cuda/nccl.h", ["nccl.h", "cuda_runtime.h", "crt/host_config.h"]),
    "nvml": ("topo/nvml.h", ["nvml.h"]),
}


def folder_with(header):
    packages = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/*/include"))
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    for folder in [*packages, toolkit / "include"]:
        if (folder / header).exists():
            return folder
    pytest.skip(f"neither a CUDA toolkit nor an installed package has {header}")


@pytest.mark.parametrize("library", HEADERS)
def test_each_entry_matches_nvidias_header(library, tmp_path):
    ours, theirs = HEADERS[library]
    folders = [f"-isystem{folder_with(header)}" for header in theirs]
    text = (_build.SOURCES / ours).read_text()
    entries = re.findall(r'(\w+)\{\s*"(\w+)"\}', text)
    assert len(entries) == len(re.findall(r"^  Entry<", text, re.MULTILINE))
    checks = [f"static_assert(matches(&Table::{name}, {symbol}));" for name, symbol in entries]
    (tmp_path / "entries.inc").write_text("\n".join(checks))

    compiler = os.environ.get("CXX", "c++")
    options = ["-std=c++20", "-fsyntax-only", f"-DCHECK_{library.upper()}"]
    _build.run_tool([compiler, *options, f"-I{_build.SOURCES}", f"-I{tmp_path}", *folders, CHECKS])


@pytest.mark.parametrize("library", HEADERS)
def test_no_constant_is_left_unchecked(library):
    text = (_build.SOURCES / HEADERS[library][0]).read_text()
    constants = set(re.findall(r"\b(k[A-Z]\w*) = ", text)) - {"kName"}
    assert constants
    assert constants <= set(
        re.findall(r"static_assert\(\w+\((?:\w+::)?(k\w+),", CHECKS.read_text())
    )
