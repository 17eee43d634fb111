"""The speeds that meshccl means to reach."""

import dataclasses
from collections.abc import Callable
from statistics import geometric_mean

from peers.races import (
    COPY,
    GIB,
    GLOO,
    IDLE,
    KIB,
    MIB,
    MPIS,
    OPEN_MPI,
    SHORT_FLOATS,
    Heat,
    compared,
    ratio,
)

Figure = Callable[[list[Heat]], float]


@dataclasses.dataclass(frozen=True)
class Target:
    race: str
    title: str
    figure: Figure
    least_size: int = 0
    most_size: int = GIB
    is_cost: bool = False  # so that less is better
    mean: float | None = None  # the bound on the geometric mean over the sizes
    worst: float = 1  # the bound at every size

    def figures(self, by_size: dict[int, list[Heat]]) -> dict[int, float]:
        sizes = [size for size in by_size if self.least_size <= size <= self.most_size]
        return {size: self.figure(by_size[size]) for size in sizes}

    def is_met_by(self, figures: list[float]) -> bool:
        if self.mean is not None and geometric_mean(figures) < self.mean:
            return False
        return max(figures) <= self.worst if self.is_cost else min(figures) >= self.worst


def against(*peers: str) -> Figure:
    return lambda heats: ratio(heats, *peers)


def in_copies(heats: list[Heat]) -> float:
    return 1 / ratio(heats, COPY)


def microseconds_over_idle(heats: list[Heat]) -> float:
    return compared(heats[0], IDLE, lambda idle, ours: ours - idle) * 1e6


TARGETS = [
    Target("all_reduce", "× MPI", against(*MPIS), 64 * KIB, mean=2, worst=1),
    Target("reduce_scatter", "× MPI", against(*MPIS), mean=2, worst=1),
    *(
        Target(race, "× MPI", against(*MPIS), mean=1, worst=1 / 1.2)
        for race in ("all_gather", "all_to_all", "broadcast")
    ),
    Target("all_reduce", "× Gloo", against(GLOO), most_size=4 * KIB, worst=30),
    Target(
        "all_reduce",
        "µs more than the idle backend",
        microseconds_over_idle,
        most_size=4 * KIB,
        is_cost=True,
        worst=1.5,
    ),
    Target("all_reduce", "time over one copy's", in_copies, 16 * MIB, is_cost=True, worst=1.5),
    Target("growth", "time over one copy's", in_copies, is_cost=True, worst=1.5),
    *(
        Target(
            "all_reduce", f"{dtype}'s time over float's", against(dtype), is_cost=True, worst=1.3
        )
        for dtype in SHORT_FLOATS
    ),
    Target("four_ranks", "× Gloo", against(GLOO), worst=3),
    Target("tcp", "× Gloo", against(GLOO), most_size=64 * KIB, worst=5),
    Target("tcp", "× Gloo", against(GLOO), 128 * KIB, worst=1.3),
    Target("tcp", "× Open MPI", against(OPEN_MPI), MIB, worst=1),
]
