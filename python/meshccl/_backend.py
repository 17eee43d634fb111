"""Registers the backend with torch.distributed."""

import atexit

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from meshccl._loader import native, provide_kernels

NAME = "meshccl"


def _has_gpu() -> bool:
    # Unlike is_available(), this does not start CUDA, which would break a later fork.
    return torch.cuda.device_count() > 0 and torch.version.hip is None


def create(options: _DistributedBackendOptions, _group_options: object) -> native.Backend:
    if _has_gpu():
        provide_kernels()
    return native.Backend(options.store, options.group_rank, options.group_size, options.timeout)


def register() -> None:
    # "cuda" only where there is one, or parts of torch would put their tensors on it.
    devices = ["cpu", "cuda"] if _has_gpu() else ["cpu"]
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=devices)
    atexit.register(native.close_all_groups)
