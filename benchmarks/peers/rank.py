"""One rank of a job. The contenders take turns on the same memory, in the same Python loop."""

import functools
import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

from meshccl._workloads import Case, Workload
from peers.races import COPY, GLOO, IDLE, MPIS, OURS, RACES, SHORT_FLOATS, Heat, Race
from timing import samples_in_turn, seconds_per_call

SECONDS_PER_SAMPLE = 0.01
CPU = torch.device("cpu")

Call = Callable[[], object]


def make_groups() -> dict[str, dist.ProcessGroup]:
    idle = importlib.import_module("idle_backend").IdleBackend
    dist.Backend.register_backend(
        "idle", lambda _store, rank, ranks, _timeout: idle(rank, ranks), devices=["cpu"]
    )
    backends = {OURS: "meshccl", GLOO: "gloo", IDLE: "idle"}
    return {name: dist.new_group(backend=backend) for name, backend in backends.items()}


def mpi_call(collective: str, workload: Workload) -> Call:
    world, source, target = MPI.COMM_WORLD, workload.input.numpy(), workload.output.numpy()
    calls: dict[str, Call] = {
        "all_reduce": functools.partial(world.Allreduce, MPI.IN_PLACE, target),
        "reduce_scatter": functools.partial(world.Reduce_scatter_block, source, target),
        "all_gather": functools.partial(world.Allgather, source, target),
        "all_to_all": functools.partial(world.Alltoall, source, target),
        "broadcast": functools.partial(world.Bcast, target),
    }
    return calls[collective]


def checked(name: str, workload: Workload, call: Call) -> Call:
    workload.fill()
    call()
    if workload.check_and_clear():
        raise SystemExit(f"{name} returned wrong values for {workload.nbytes} bytes")
    return call


def calls_of(
    race: Race, size: int, names: list[str], groups: dict[str, dist.ProcessGroup]
) -> dict[str, Call]:
    floats = Workload(Case(race.collective, "float", "sum", 0), size, CPU)
    calls = {}
    for name in names:
        if name in MPIS:
            calls[name] = checked(name, floats, mpi_call(race.collective, floats))
        elif name in SHORT_FLOATS:
            shorts = Workload(Case(race.collective, name, "sum", 0), size, CPU)
            calls[name] = checked(name, shorts, shorts.call(groups[OURS]))
        elif name == COPY:
            calls[name] = functools.partial(torch.zeros_like(floats.input).copy_, floats.input)
        elif name == IDLE:
            calls[name] = floats.call(groups[name])
        else:
            calls[name] = checked(name, floats, floats.call(groups[name]))
    return calls


def run_heat(calls: dict[str, Call], repeats: int) -> Heat:
    counts = {}
    for name, call in calls.items():
        call()
        counts[name] = max(2, int(SECONDS_PER_SAMPLE / seconds_per_call(call, 3)))

    def sample(name: str) -> float:
        calls[name]()  # or it would pay for the last contender's use of the cache
        return seconds_per_call(calls[name], counts[name])

    return dict(zip(calls, samples_in_turn(sample, list(calls), repeats), strict=True))


def main(folder: Path) -> None:
    orders = json.loads((folder / "orders.json").read_text())
    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("meshccl", init_method=store, rank=world.rank, world_size=world.size)
    groups = make_groups()

    heats = []
    for race, names in orders["contenders"].items():
        for size in RACES[race].sizes:
            calls = calls_of(RACES[race], size, names, groups)
            heats.append((race, size, run_heat(calls, orders["repeats"])))
    if world.rank == 0:
        (folder / "heats.json").write_text(json.dumps(heats))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
