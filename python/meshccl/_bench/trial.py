"""One contender's calls on one set of tensors: issuing, timing and checking them on this rank."""

import contextlib
import functools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from meshccl._bench.settings import Timing
from meshccl._calls import algorithm
from meshccl._workloads import Workload

_COALESCING = ("all_reduce", "all_gather", "reduce_scatter")


class Trial:
    """An iteration makes one call on each workload. Every rank must use a trial alike."""

    def __init__(
        self,
        collective: str,
        workloads: list[Workload],
        group: dist.ProcessGroup,
        forced: str | None,
        device: torch.device,
        timing: Timing,
    ) -> None:
        self._workloads = workloads
        self._device = device
        self._timing = timing
        self._forcing = algorithm(forced) if forced else contextlib.nullcontext()
        self._iteration = _iteration_of(collective, workloads, group)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by the iterations in each

    def warm_up(self, iterations: int) -> None:
        # Set-up cannot be captured, so a graph needs a call before it.
        self._issue(max(iterations, 1) if self._timing.graph_replays else iterations)
        self._wait_for_device()
        if self._timing.graph_replays and not self._graphs:
            self._graphs = {
                count: self._capture(count) for count in sorted({1, self._timing.iters})
            }

    def seconds_per_call(self) -> float:
        iterations = self._timing.iters
        runs = self._timing.graph_replays or 1
        dist.barrier()
        start = time.perf_counter()
        for _ in range(runs):
            self._run(iterations)
        self._wait_for_device()
        return (time.perf_counter() - start) / (runs * iterations * len(self._workloads))

    def count_wrong(self) -> int:
        """Runs an iteration on known data, in the way that it is timed."""
        for workload in self._workloads:
            workload.fill()
        self._run(1)
        return sum(workload.check_and_clear() for workload in self._workloads)

    def _run(self, iterations: int) -> None:
        if self._graphs:
            self._graphs[iterations].replay()
        elif self._timing.blocking:
            for _ in range(iterations):
                self._issue(1)
                self._wait_for_device()
                dist.barrier()
        else:
            self._issue(iterations)

    def _issue(self, iterations: int) -> None:
        iteration = self._iteration
        with self._forcing:
            for _ in range(iterations):
                iteration()

    def _capture(self, iterations: int) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # A backend's watchdog thread goes on using CUDA meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._issue(iterations)
        return graph

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _iteration_of(
    collective: str, workloads: list[Workload], group: dist.ProcessGroup
) -> Callable[[], object]:
    calls = [workload.call(group) for workload in workloads]
    if len(calls) == 1:
        return calls[0]
    if collective in _COALESCING:
        return functools.partial(_coalesce, calls, group)
    return functools.partial(_overlap, calls)


def _coalesce(calls: list[Callable[..., dist.Work]], group: dist.ProcessGroup) -> None:
    with dist.distributed_c10d._coalescing_manager(group):
        for call in calls:
            call()


def _overlap(calls: list[Callable[..., dist.Work]]) -> None:
    works = [call(async_op=True) for call in calls]
    for work in works:
        work.wait()
