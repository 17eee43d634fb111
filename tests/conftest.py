import os

import pytest
import torch

# Before the ranks' fork server starts, so that no rank inherits them.
for name in list(os.environ):
    if name.startswith("MESHCCL_") or name.endswith("_SOCKET_IFNAME"):
        del os.environ[name]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

CPU_ROUTES = ["shm", "tcp"]
GPU_ROUTES = [
    "emulated",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(torch.cuda.device_count() == 0, reason="no real GPU")
    ),
]


@pytest.fixture(params=CPU_ROUTES + GPU_ROUTES)
def route(request):
    return request.param


@pytest.fixture(params=CPU_ROUTES)
def cpu_route(request):
    return request.param


@pytest.fixture(params=GPU_ROUTES)
def gpu_route(request):
    return request.param
