"""Runs a command's work on every rank: those of torchrun, or local ones started for it."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import (
    ProcessContext,
    ProcessExitedException,
    ProcessRaisedException,
    start_processes,
)

from meshccl._backend import NAME

# Takes this rank's number on its host, and returns an exit status.
Work = Callable[[int], int]

_GRACE_SECONDS = 5  # for the other ranks to end once one has


def rank_count(requested: int | None) -> int:
    if "RANK" not in os.environ:
        return 2 if requested is None else requested
    if not os.environ.get("WORLD_SIZE", "").isdecimal():
        raise ValueError("RANK is set but WORLD_SIZE is no number; use torchrun, or unset RANK")
    launched = int(os.environ["WORLD_SIZE"])
    if requested not in (None, launched):
        raise ValueError(f"--ranks is {requested}, but torchrun started {launched}; leave it out")
    return launched


def run_on_ranks(work: Work, ranks: int) -> None:
    """Exits with the first status that is not 0."""
    if "RANK" in os.environ:
        dist.init_process_group(NAME)
        _finish(work(int(os.environ.get("LOCAL_RANK", "0"))))
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            _start_and_wait((work, ranks, Path(folder) / "store"), ranks)
        except ProcessExitedException as exited:
            sys.exit(exited.exit_code if exited.exit_code > 0 else str(exited))
        except ProcessRaisedException as raised:
            sys.exit(f"meshccl: {str(raised).strip().splitlines()[-1]}")


def _start_and_wait(arguments: tuple[Work, int, Path], ranks: int) -> None:
    """Forks, which spares each rank an import of torch; so CUDA must not have been started."""
    sys.stdout.flush()
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # until the ranks have met
    try:
        context = start_processes(_local_rank, arguments, ranks, join=False, start_method="fork")
        signal.signal(signal.SIGINT, lambda number, _: _pass_on(number, context))
        while not context.join(grace_period=_GRACE_SECONDS):
            pass
    finally:
        signal.signal(signal.SIGINT, before)


def _pass_on(number: int, context: ProcessContext) -> None:
    for process in context.processes:
        if process.is_alive():
            os.kill(process.pid, number)


def _local_rank(rank: int, work: Work, ranks: int, store: Path) -> None:
    torch.set_num_threads(1)  # as torchrun does
    dist.init_process_group(NAME, init_method=store.as_uri(), rank=rank, world_size=ranks)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _finish(work(rank))
    except KeyboardInterrupt:
        sys.exit(130)


def _finish(status: int) -> None:
    dist.barrier()
    dist.destroy_process_group()
    if status != 0:
        sys.exit(status)
