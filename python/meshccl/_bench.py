"""`meshccl bench`: times a collective with nccl-tests' flags and columns, and checks it."""

import argparse
import contextlib
import dataclasses
import functools
import json
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from meshccl._arguments import at_least, size_in_bytes
from meshccl._backend import NAME
from meshccl._calls import algorithm, history
from meshccl._explain import explain
from meshccl._launch import rank_count, run_on_ranks
from meshccl._workloads import (
    COLLECTIVES,
    DTYPES,
    OPS,
    REDUCING,
    ROOTED,
    Case,
    Workload,
    bus_factor,
)

FORMAT_VERSION = 1
_REPEATS = 5
_HEADER = (
    f"#{'size':>11} {'count':>11} {'type':>8} {'redop':>5} {'root':>4} {'time':>11} {'algbw':>7} "
    f"{'busbw':>7} {'#wrong':>6}  backend  algorithm\n"
    f"#{'(B)':>11} {'(elements)':>11} {'':>19} {'(us)':>11} {'(GB/s)':>7} {'(GB/s)':>7}"
)


@dataclasses.dataclass(frozen=True)
class Row:
    size: int
    count: int
    type: str
    redop: str
    root: int
    time_us: float
    algbw_gbps: float
    busbw_gbps: float
    wrong: int | None
    backend: str
    algorithm: str | None

    def __str__(self) -> str:
        wrong = "N/A" if self.wrong is None else self.wrong
        return (
            f"{self.size:>12} {self.count:>11} {self.type:>8} {self.redop:>5} {self.root:>4} "
            f"{self.time_us:>11.2f} {self.algbw_gbps:>7.2f} {self.busbw_gbps:>7.2f} {wrong:>6}  "
            f"{self.backend:<8} {self.algorithm or '-'}"
        )


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"Times a collective. A time is the slowest rank's, and the median of {_REPEATS} repeats "
        "in which the backends take turns."
    )
    add = parser.add_argument
    add("collective", choices=COLLECTIVES, metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add("--ranks", type=at_least(1), help="local ranks to start (2), unless under torchrun")
    add("-b", "--minbytes", type=size_in_bytes, default="8", help="the first size (8)")
    add(
        "-e", "--maxbytes", type=size_in_bytes, help="the largest size (32M, or -b if that is more)"
    )
    add("-f", "--stepfactor", type=at_least(2), default=2, help="from one size to the next (2)")
    add("-n", "--iters", type=at_least(1), default=20, help="calls in each repeat (20)")
    add("-w", "--warmup_iters", type=at_least(0), default=5, help="calls before timing (5)")
    add("-d", "--datatype", choices=DTYPES, default="float")
    add("-o", "--op", choices=OPS, default="sum")
    add("-r", "--root", type=at_least(0), default=0)
    add("-c", "--check", type=at_least(0), default=1, help="0 skips the check of results")
    add("--backend", default=NAME, help="one, or several with commas: meshccl,gloo,nccl")
    add("--algorithm", metavar="SPEC", help="force this algorithm for meshccl")
    add("--device", choices=("cpu", "cuda"), help="cuda if nccl is a backend, and else cpu")
    add("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> None:
    ranks = rank_count(options.ranks)
    options.backend = list(dict.fromkeys(name.strip() for name in options.backend.split(",")))
    options.device = options.device or ("cuda" if "nccl" in options.backend else "cpu")
    if options.maxbytes is None:
        options.maxbytes = max(32 << 20, options.minbytes)
    if options.minbytes > options.maxbytes:
        raise ValueError(f"-b is {options.minbytes} and -e only {options.maxbytes}; swap them")
    for name in options.backend:
        is_known = name in dist.Backend.backend_list and name != dist.Backend.UNDEFINED
        if not is_known or not dist.is_backend_available(name):
            raise ValueError(f"this torch has no backend {name!r}; try meshccl or gloo")
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU; pass --device cpu")
    # Refuses a bad root or algorithm before any rank starts.
    explain(
        options.collective,
        ranks,
        algorithm=options.algorithm,
        device=options.device,
        root=options.root,
    )
    run_on_ranks(functools.partial(_bench_on_rank, options), ranks)


def _sizes(options: argparse.Namespace) -> list[int]:
    if options.collective == "barrier":
        return [0]
    sizes = [options.minbytes]
    while (following := max(1, sizes[-1] * options.stepfactor)) <= options.maxbytes:
        sizes.append(following)
    return sizes


def _bench_on_rank(options: argparse.Namespace, local_rank: int) -> int:
    device = torch.device("cpu")
    if options.device == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    groups = {name: dist.new_group(backend=name) for name in options.backend}
    case = Case(options.collective, options.datatype, options.op, options.root)
    about = {"collective": case.collective, "ranks": dist.get_world_size(), "device": device.type}
    prints_table = dist.get_rank() == 0 and not options.json
    if prints_table:
        print("# {collective}, {ranks} ranks, {device} tensors".format(**about))
        print(_HEADER)

    rows: list[Row] = []
    for nbytes in _sizes(options):
        workload = Workload(case, nbytes, device)
        if rows and rows[-1].size == workload.nbytes:  # small sizes round to the same
            continue
        measured = _measure(workload, groups, device, options)
        rows += measured
        if prints_table:
            print(*measured, sep="\n", flush=True)
    if dist.get_rank() == 0 and options.json:
        results = [dataclasses.asdict(row) for row in rows]
        print(json.dumps({"version": FORMAT_VERSION, **about, "results": results}, indent=2))
    return int(any(row.wrong for row in rows))


def _seconds_per_call(call: Callable[[], object], calls: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / max(calls, 1)


def _over_ranks(value: float, op: dist.ReduceOp.RedOpType) -> float:
    tensor = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return float(tensor)


def _measure(
    workload: Workload,
    groups: dict[str, dist.ProcessGroup],
    device: torch.device,
    options: argparse.Namespace,
) -> list[Row]:
    def forced() -> contextlib.AbstractContextManager[None]:
        return algorithm(options.algorithm) if options.algorithm else contextlib.nullcontext()

    samples: dict[str, list[float]] = {name: [] for name in groups}
    for repeat in range(_REPEATS):
        for name, group in groups.items():
            call = workload.call(group)
            with forced():
                _seconds_per_call(call, options.warmup_iters if repeat == 0 else 0, device)
                dist.barrier()
                seconds = _seconds_per_call(call, options.iters, device)
            samples[name].append(_over_ranks(seconds, dist.ReduceOp.MAX))

    rows = []
    for name, group in groups.items():
        with forced():
            own_wrong = workload.count_wrong(group) if options.check else 0
        seconds = statistics.median(samples[name])
        gbps = workload.nbytes / seconds / 1e9
        rows.append(
            Row(
                size=workload.nbytes,
                count=workload.count,
                type=options.datatype,
                redop=options.op if options.collective in REDUCING else "none",
                root=options.root if options.collective in ROOTED else -1,
                time_us=seconds * 1e6,
                algbw_gbps=gbps,
                busbw_gbps=gbps * bus_factor(options.collective, group.size()),
                wrong=int(_over_ranks(own_wrong, dist.ReduceOp.SUM)) if options.check else None,
                backend=name,
                algorithm=history(group)[-1].algorithm if name == NAME else None,
            )
        )
    return rows
