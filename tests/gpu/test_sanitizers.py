"""The kernels under ThreadSanitizer and AddressSanitizer, with ranks as threads."""

import os
import subprocess

import pytest

from support import build


def run_threads(sanitizer, folder, **variables):
    # Without randomised addresses, which the sanitizers of older compilers cannot all map around.
    tool = build.built(f"threads_tool_{sanitizer}")
    command = ["setarch", "-R", tool, "3", folder, f"libkernels_{sanitizer}.so"]
    # The core is not instrumented, so its calls to libc would look unordered.
    options = {
        "TSAN_OPTIONS": "halt_on_error=1 ignore_interceptors_accesses=1",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    # ThreadSanitizer sees the order that sockets give, but not that of memory mapped twice.
    environment = {**os.environ, "MESHCCL_TRANSPORT": "tcp", **options, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("sanitizer", "path"),
    [
        ("thread", "peer"),
        ("thread", "shared"),
        *(("address", path) for path in ("peer", "host", "shared", "staged")),
    ],
)
def test_a_sanitizer_finds_nothing(sanitizer, path, tmp_path):
    result = run_threads(sanitizer, tmp_path, MESHCCL_CUDA_PATH=path)
    assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr


def test_thread_sanitizer_catches_a_weakened_release(tmp_path):
    result = run_threads(
        "thread", tmp_path, MESHCCL_CUDA_PATH="peer", EMULATED_GPU_FAULT="weak_release"
    )
    assert "ThreadSanitizer: data race" in result.stderr
    assert "meshccl::device::Bulk" in result.stderr
