"""Steering a group's calls, and looking back at them."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch.distributed as dist

from meshccl._loader import native


@dataclasses.dataclass(frozen=True)
class Call:
    """A collective that a group has made. `nbytes` is the size of the whole vector."""

    collective: str
    nbytes: int
    algorithm: str


def check_spec_type(spec: object) -> None:
    if not isinstance(spec, str):
        raise TypeError(f"an algorithm is a string such as 'ring', not {spec!r}")


def algorithm(spec: str) -> contextlib.AbstractContextManager[None]:
    """Forces `spec`, within a `with` block, for the collectives that it implements.

    Every rank must force the same. It holds for this thread and for backward passes started from
    it. A call raises ValueError if the spec does not fit its group.
    """
    check_spec_type(spec)
    native.check_algorithm(spec)
    return _forcing(spec)


@contextlib.contextmanager
def _forcing(spec: str) -> Iterator[None]:
    outer = native.force(spec)
    try:
        yield
    finally:
        native.force(outer)


def history(group: dist.ProcessGroup | None = None) -> list[Call]:
    """The recent collectives of `group` (by default the world) on this rank, newest last."""
    return [Call(*call) for call in _backend_of(group).history()]


def _backend_of(group: dist.ProcessGroup | None) -> native.Backend:
    if group is None:
        group = dist.group.WORLD
    if group is None:
        raise ValueError("there is no group yet; call dist.init_process_group('meshccl') first")
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("this rank is not in that group; pass a group that it belongs to")
    for device in group._device_types:
        backend = group._get_backend(device)
        # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps every backend.
        backend = getattr(backend, "wrapped_pg", backend)
        if isinstance(backend, native.Backend):
            return backend
    raise ValueError(f"the group's backend is {dist.get_backend(group)}; pass a meshccl group")
