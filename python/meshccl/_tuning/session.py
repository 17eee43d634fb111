"""`meshccl.tune`: one run of the tuner on every rank of a group."""

import collections
import contextlib
import dataclasses
import datetime
import importlib.metadata
import math
import numbers
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshccl._calls import Call, backend_of
from meshccl._loader import native
from meshccl._tuning import file
from meshccl._tuning.format import Document
from meshccl._tuning.model import Model
from meshccl._tuning.report import Progress, Report
from meshccl._tuning.rig import Cell, InterruptError, Rig
from meshccl._tuning.search import GRID, Search
from meshccl._tuning.table import Key, Span, rules_of
from meshccl._workloads import COLLECTIVES, Case, Workload

_ELEMENT_BYTES = 4


def tune(
    group: dist.ProcessGroup | None = None,
    seconds: float = 60,
    *,
    calls: Iterable[Call] | None = None,
    device: str | torch.device | None = None,
) -> None:
    """Finds the fastest algorithms for `group` within `seconds`, uses them, and saves them.

    Every rank of the group must call it, with no other call pending. Rank 0's `seconds` and `calls`
    count. Given `calls`, such as `meshccl.history(group)`, it spends the time on their sizes.
    Without `device` it tunes for CPU tensors, and for CUDA tensors if every rank uses a GPU.
    On Ctrl-C it keeps what it has found, and then raises KeyboardInterrupt.
    """
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds is {seconds!r}; pass a number")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds is {seconds}; pass a number above 0")
    if calls is not None:
        calls = list(calls)
        if not all(isinstance(call, Call) for call in calls):
            raise TypeError("calls has something that is no Call; pass meshccl.history(group)")
    deadline = time.monotonic() + float(seconds)
    run(group, deadline, COLLECTIVES, calls, device, lambda report: print(report, file=sys.stderr))


def run(
    group: dist.ProcessGroup | None,
    deadline: float,
    collectives: Sequence[str],
    calls: Sequence[Call] | None,
    device: str | torch.device | None,
    on_report: Callable[[Report], None],
) -> None:
    """`on_report` is called on rank 0, for each device."""
    backend_of(group)
    group = group or dist.group.WORLD
    assert group is not None
    with _deferred_interrupt() as interrupt, _unforced():
        control = Rig(group, torch.device("cpu"), interrupt.is_set)
        devices = _devices(group, control, device, calls)
        for index, each in enumerate(devices):
            now = time.monotonic()
            until = now + (deadline - now) / (len(devices) - index)
            weights = _weights(collectives, calls, _kind_of(each), group.size())
            if each.type != "cpu":
                weights.pop(Cell("barrier", 0), None)  # which meets on the host
            _tune_device(
                group,
                Rig(group, each, interrupt.is_set),
                each,
                weights,
                calls is None,
                until,
                on_report,
            )
            if control.greatest([interrupt.is_set()]) != [0]:
                raise KeyboardInterrupt


def _tune_device(
    group: dist.ProcessGroup,
    rig: Rig,
    device: torch.device,
    weights: Mapping[Cell, float],
    is_grid: bool,
    deadline: float,
    on_report: Callable[[Report], None],
) -> None:
    backend, on_gpu = backend_of(group), device.type != "cpu"
    if on_gpu:  # the first call finds the path
        Workload(Case("all_reduce", "float", "sum", 0), 4, device, group).call(group)()
    topology = backend.topology(on_gpu)
    key = Key(f"{topology.digest():016x}", group.size(), _kind_of(device))

    search = None
    if group.rank() == 0:
        with Progress(key.device, deadline) as progress, contextlib.suppress(InterruptError):
            search = Search(
                rig.time, Model(topology, on_gpu), weights, is_grid, deadline, progress.show
            )
            search.run()
        assert search is not None
        result = _result_of(search, key)
        rig.finish(result)
    else:
        result = rig.serve()

    choices = {name: dict(pairs) for name, pairs in result["choices"].items()}
    backend.retune(on_gpu, rules_of(key, choices))
    # The next job's rank 0 may be on another host, with a file of its own.
    is_saved = group.rank() in map(min, topology.hosts()) and _save(key, result)
    if search is not None:
        findings = list(search.findings.values())
        path = file.tuning_path() if is_saved else None
        on_report(Report(key, result["notes"]["links"], findings, len(weights), choices, path))


def _result_of(search: Search, key: Key) -> dict[str, Any]:
    """What every rank needs, as JSON has it."""
    spans = search.spans()
    try:
        document = file.read(file.tuning_path())
    except ValueError:
        document = Document()  # saving will say what is wrong
    hosts = search.model.topology.hosts()
    measured = {
        "on": socket.gethostname(),
        "hosts": len(hosts),
        "at": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
        "meshccl": importlib.metadata.version("meshccl"),
        "torch": str(torch.__version__),
    }
    return {
        "spans": {name: list(map(dataclasses.astuple, each)) for name, each in spans.items()},
        "choices": {
            name: list(each.items()) for name, each in file.merged(document, key, spans).items()
        },
        "notes": {"measured": measured, "links": search.model.links(len(hosts) > 1)},
    }


def _save(key: Key, result: Mapping[str, Any]) -> bool:
    spans = {name: [Span(*span) for span in each] for name, each in result["spans"].items()}
    if not spans:
        return False
    try:
        file.save(file.tuning_path(), key, spans, result["notes"])
    except ValueError as error:
        print(f"meshccl: {error}. The choices hold for this group alone.", file=sys.stderr)
        return False
    return True


def _kind_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "cuda"


def _devices(
    group: dist.ProcessGroup,
    control: Rig,
    given: str | torch.device | None,
    calls: Sequence[Call] | None,
) -> list[torch.device]:
    served = {device.type for device in group._device_types}
    if given is not None:
        device = torch.device(given)
        if device.type not in served:
            raise ValueError(
                f"the group takes no {device.type} tensors; pass one of {sorted(served)}"
            )
        return [device]

    wanted = {"cpu", "cuda"} if calls is None else {call.device for call in calls}
    has_gpu = "cuda" in served and torch.cuda.is_initialized()
    is_first = group.rank() == 0
    lacks_gpu, *wants = control.greatest(
        [not has_gpu, *(is_first and kind in wanted for kind in ("cuda", "cpu"))]
    )
    devices = []
    if wants[0] and not lacks_gpu:
        devices.append(group.bound_device_id or torch.device("cuda", torch.cuda.current_device()))
    if wants[1] and "cpu" in served:
        devices.append(torch.device("cpu"))
    if not devices:
        raise ValueError(
            "there is nothing to tune; pass calls that the group has made, or a device"
        )
    return devices


def _weights(
    collectives: Sequence[str], calls: Sequence[Call] | None, device: str, ranks: int
) -> dict[Cell, float]:
    """A job's sizes matter as they are frequent and long."""
    if calls is None:
        return {
            Cell(name, 0 if name == "barrier" else max(size, _ELEMENT_BYTES * ranks)): 1
            for name in collectives
            for size in GRID
        }
    counts = collections.Counter(
        Cell(call.collective, call.nbytes)
        for call in calls
        if call.device == device and call.collective in collectives
    )
    return {cell: count * math.sqrt(cell.nbytes + (1 << 16)) for cell, count in counts.items()}


@contextlib.contextmanager
def _unforced() -> Iterator[None]:
    forced = native.force(None)
    try:
        yield
    finally:
        native.force(forced)


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Ctrl-C within a call would fail the group, so it is noted, and all ranks stop together.

    Launchers pass the signal on, so a rank may get it twice. One that comes later is not put off.
    """
    patience_seconds = 3
    interrupt = threading.Event()
    first_at = math.inf

    def note(_number: int, _frame: object) -> None:
        nonlocal first_at
        first_at = min(first_at, time.monotonic())
        if time.monotonic() > first_at + patience_seconds:
            raise KeyboardInterrupt
        interrupt.set()

    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if threading.current_thread() is not threading.main_thread() or not is_usual:
        yield interrupt
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
