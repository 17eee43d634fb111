"""What is timed against what. A process can hold only one MPI, so each has jobs of its own."""

import dataclasses
from collections.abc import Callable
from operator import truediv
from statistics import median

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SHORT = (8, 64, 512, 4 * KIB)
MEDIUM = (16 * KIB, 64 * KIB, 256 * KIB)
LONG = (MIB, 4 * MIB, 16 * MIB, 64 * MIB, 128 * MIB)
EVERY = SHORT + MEDIUM + LONG

OURS, GLOO, OPEN_MPI, MPICH = "meshccl", "Gloo", "Open MPI", "MPICH"
IDLE, COPY = "idle backend", "one copy"
SHORT_FLOATS = ("bfloat16", "half")  # meshccl again, on as many bytes of these
MPIS = (OPEN_MPI, MPICH)


@dataclasses.dataclass(frozen=True)
class Race:
    collective: str
    sizes: tuple[int, ...]
    peers: tuple[str, ...]
    ranks: int = 2
    transport: str = "shm"

    @property
    def mpis(self) -> list[str]:
        return [peer for peer in self.peers if peer in MPIS]


RACES = {
    "all_reduce": Race("all_reduce", EVERY, (GLOO, *MPIS, IDLE, COPY, *SHORT_FLOATS)),
    "reduce_scatter": Race("reduce_scatter", LONG, (GLOO, *MPIS)),
    "all_gather": Race("all_gather", LONG, (GLOO, *MPIS)),
    "all_to_all": Race("all_to_all", LONG, (GLOO, *MPIS)),
    "broadcast": Race("broadcast", LONG, (GLOO, *MPIS)),
    "four_ranks": Race("all_reduce", EVERY, (GLOO,), ranks=4),
    "tcp": Race("all_reduce", EVERY, (GLOO, OPEN_MPI), transport="tcp"),
    "growth": Race("all_reduce", (128 * MIB, 256 * MIB, 512 * MIB, GIB), (COPY,)),
}

# By contender, the seconds of each turn in one job at one size.
Heat = dict[str, list[float]]

# By race and size, a heat for each job.
Results = dict[str, dict[int, list[Heat]]]


def compared(heat: Heat, peer: str, compare: Callable[[float, float], float]) -> float:
    """A peer's time against meshccl's. Turn by turn, since a machine's speed drifts."""
    return median(map(compare, heat[peer], heat[OURS]))


def ratio(heats: list[Heat], *peers: str) -> float:
    """The time of the fastest of `peers` over meshccl's in the same job."""
    return min(compared(heat, peer, truediv) for heat in heats for peer in peers if peer in heat)
