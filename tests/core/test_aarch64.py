"""The core, built for aarch64 and run under qemu. test_simd.py does that for NEON.

qemu orders memory as this machine does, so the weaker ordering of real Arm cores goes untested.
"""

import platform
import subprocess

import pytest

from support import build

pytestmark = pytest.mark.skipif(platform.machine() == "aarch64", reason="all tests run natively")


def lines_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]}: {result.stderr}"
    return result.stdout.splitlines()


@pytest.mark.parametrize(
    "case",
    [
        *(f"all {ranks}" for ranks in (*range(1, 10), 12, 16)),
        *(f"placed {seed}" for seed in range(4)),
        *(f"plant {mistake}" for mistake in ("no_sender", "counted_twice", "operands_swapped")),
    ],
)
def test_the_same_algorithms_are_offered_and_verified(case):
    native = lines_of(build.built("verify_tool"), *case.split())
    assert native
    assert lines_of(*build.under_qemu("verify_tool"), *case.split()) == native


def test_mixed_calls_give_right_values_and_faults_their_causes():
    lines = lines_of(*build.under_qemu("mix_tool"), "0", "10")
    transports_and_faults = {tuple(line.split()[2:]) for line in lines}
    assert len(transports_and_faults) == 2 * 5
