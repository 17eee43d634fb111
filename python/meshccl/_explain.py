"""What would run, and how long it would take. Needs no group and no GPU."""

import dataclasses
import functools
import operator

import torch

from meshccl._calls import check_string
from meshccl._loader import native


@dataclasses.dataclass(frozen=True, slots=True)
class Message:
    src: int
    dst: int
    nbytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """An algorithm for one case, and the seconds that the cost model predicts for it."""

    collective: str
    ranks: int
    root: int
    nbytes: int
    algorithm: str
    seconds: float

    @functools.cached_property
    def rounds(self) -> list[list[Message]]:
        """Every rank's messages, round by round. Built on demand: a ring has 2 p² of them."""
        listed = native.messages(
            self.collective, self.ranks, self.root, self.nbytes, self.algorithm
        )
        return [[Message(*message) for message in messages] for messages in listed]


def algorithms(collective: str, ranks: int, *, device: str | torch.device = "cpu") -> list[str]:
    """Every spec that can serve `collective` at this rank count."""
    check_string("collective", collective, "all_reduce")
    return native.algorithms(collective, _whole_number("ranks", ranks, bits=31), _is_gpu(device))


def explain(
    collective: str,
    ranks: int,
    nbytes: int = 0,
    *,
    algorithm: str | None = None,
    device: str | torch.device = "cpu",
    root: int = 0,
) -> Plan:
    """Prices `algorithm`, or else the cost model's choice, for ranks on one host."""
    check_string("collective", collective, "all_reduce")
    if algorithm is not None:
        check_string("algorithm", algorithm, "ring")
    ranks = _whole_number("ranks", ranks, bits=31)
    root = _whole_number("root", root, bits=31)
    nbytes = _whole_number("nbytes", nbytes, bits=63)
    spec, seconds = native.choose_and_price(
        collective, ranks, root, nbytes, _is_gpu(device), algorithm
    )
    return Plan(
        collective=collective,
        ranks=ranks,
        root=root,
        nbytes=nbytes,
        algorithm=spec,
        seconds=seconds,
    )


def _whole_number(name: str, value: int, bits: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass a whole number") from None
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} is {number}; pass a number from 0 to 2**{bits} - 1")
    return number


def _is_gpu(device: str | torch.device) -> bool:
    kind = str(device).partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device is {str(device)!r}; choose 'cpu' or 'cuda'")
    return kind == "cuda"
