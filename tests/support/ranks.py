"""Runs a function on several ranks, each a fresh process.

They are forked from a server that has imported torch, so a rank starts in milliseconds.
"""

import dataclasses
import datetime
import faulthandler
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support import build, emulated_gpu

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["meshccl", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.testing", __name__]
)
_LIMIT_SECONDS = 240


@dataclasses.dataclass(frozen=True)
class Rank:
    """What a test's function is given."""

    rank: int
    size: int
    device: torch.device
    store: str

    def join(self, seconds=120, **options):
        timeout = datetime.timedelta(seconds=seconds)
        dist.init_process_group(
            "meshccl", self.store, timeout, world_size=self.size, rank=self.rank, **options
        )

    def lasting_store(self):
        """For joining more than once. After `join`, torch removes the file under a quick rank."""
        return dist.FileStore(self.store.removeprefix("file://"), -1)


def _device_for(route, rank):
    if route == "emulated":
        return emulated_gpu.install()
    if route == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _main(function, arguments, rank, size, store, route, environment, joins, pipe):
    faulthandler.enable()
    faulthandler.dump_traceback_later(_LIMIT_SECONDS - 5)
    torch.set_num_threads(1)
    os.environ.update(environment)
    try:
        me = Rank(rank, size, _device_for(route, rank), store)
        if joins:
            me.join()
        result = function(me, *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def run_ranks(function, size, *arguments, route="shm", environment=None, joins=True, dying=()):
    """Returns each rank's result. `route` is shm, tcp, emulated or cuda.

    The ranks in `dying` are expected to end without one.
    """
    if route == "cuda" and size > max(3, torch.cuda.device_count()):
        pytest.skip(f"{size} ranks would take too long to share this machine's GPUs")
    if route == "emulated":
        build.built("emulated_device")
    environment = {"MESHCCL_TRANSPORT": "tcp" if route == "tcp" else "auto", **(environment or {})}

    processes, pipes = [], []
    with tempfile.TemporaryDirectory() as folder:
        store = (Path(folder) / "store").as_uri()
        try:
            for rank in range(size):
                ours, theirs = _CONTEXT.Pipe(duplex=False)
                settings = (rank, size, store, route, environment, joins, theirs)
                process = _CONTEXT.Process(target=_main, args=(function, arguments, *settings))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            return _collect(pipes, dying)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(pipes, dying):
    results = [None] * len(pipes)
    waiting = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in dying}
    failures = []
    deadline = time.monotonic() + _LIMIT_SECONDS
    while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank], failure = pipe.recv()
            except EOFError:
                failure = "it crashed"
            if failure:
                failures.append(f"--- rank {rank} ---\n{failure}")
                deadline = min(deadline, time.monotonic() + 2)
    if waiting:
        failures.append(f"ranks {sorted(waiting.values())} did not end")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return results
