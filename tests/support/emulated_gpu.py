"""Makes the emulated GPU this process's accelerator, as the device "emu"."""

import contextlib
import ctypes
import functools
import types

import torch
import torch.distributed as dist

from meshccl import _backend
from meshccl._loader import native
from support import build

NAME = "emu"


@functools.cache
def _library():
    return ctypes.CDLL(str(build.EMULATED_DEVICE))


def _device_module():
    module = types.ModuleType(NAME)
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 1
    module.current_device = lambda: 0
    module.set_device = module.manual_seed_all = lambda _: None
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.synchronize = torch.accelerator.synchronize
    module.current_stream = torch.accelerator.current_stream
    module.stream = lambda stream: stream or contextlib.nullcontext()
    module.Stream = functools.partial(torch.Stream, NAME)
    module.Event = functools.partial(torch.Event, NAME)
    return module


def install():
    torch.utils.rename_privateuse1_backend(NAME)
    _library().emulator_install()
    torch._register_device_module(NAME, _device_module())
    native.use_emulated_gpu()
    native.substitute_library("libcuda.so.1", str(build.EMULATED_DRIVER))
    native.set_kernel_file(str(build.EMULATED_DRIVER))
    _backend.provide_kernels = lambda: None  # where there is a real GPU too
    dist.Backend.register_backend(
        "meshccl", _backend.create, extended_api=True, devices=["cpu", NAME]
    )
    return torch.device(NAME, 0)


def stall_current_stream(device, milliseconds):
    """Keeps the stream busy, on an emulated or a real GPU."""
    if device.type == NAME:
        _library().emulator_stall_current_stream(milliseconds)
    else:
        torch.cuda._sleep(milliseconds * 2_000_000)
