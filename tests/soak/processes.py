"""The ranks and their store, each forked from this process, which has imported torch."""

import contextlib
import ctypes
import datetime
import faulthandler
import multiprocessing
import os
import signal
import socket
import time
import traceback
from multiprocessing.connection import wait

import torch.distributed as dist

TIMEOUT = datetime.timedelta(seconds=60)
LOOPBACK = "127.0.0.1"

_CONTEXT = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1


class SoakFailure(Exception):
    pass


class Child:
    """Runs `function(tell, *arguments)`, in which `tell` sends the parent a message."""

    def __init__(self, function, *arguments):
        self.pipe, theirs = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=self._run, args=(function, theirs.send, arguments))
        self._process.start()
        theirs.close()

    @staticmethod
    def _run(function, tell, arguments):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        faulthandler.enable()
        try:
            function(tell, *arguments)
        except Exception:
            tell(SoakFailure(traceback.format_exc()))

    def hear(self, seconds):
        if not self.pipe.poll(seconds):
            raise SoakFailure(f"a rank said nothing for {seconds:g} s")
        try:
            message = self.pipe.recv()
        except EOFError:
            self._process.join()
            raise SoakFailure(f"a rank crashed, with status {self._process.exitcode}") from None
        if isinstance(message, SoakFailure):
            raise message
        return message

    def kill(self):
        self._process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        self.kill()
        self._process.join()
        self.pipe.close()


def hear_all(children, seconds):
    """A message from each, in the order of coming, so that the first failure is the one raised."""
    waiting = {child.pipe: child for child in children}
    deadline = time.monotonic() + seconds
    while waiting:
        ready = wait(list(waiting), max(deadline - time.monotonic(), 0))
        if not ready:
            raise SoakFailure(f"{len(waiting)} ranks did not end within {seconds:g} s")
        yield waiting.pop(ready[0]).hear(0)


@contextlib.contextmanager
def started_ranks(function, size, *arguments):
    """Each runs `function(tell, rank, *arguments)`."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Child(function, rank, *arguments)) for rank in range(size)]


def _serve_store(tell):
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    tell(store.port)
    signal.pause()


@contextlib.contextmanager
def served_store():
    """Gives its port. As under torchrun, it outlives the ranks, and keeps all their old keys."""
    with Child(_serve_store) as server:
        yield server.hear(TIMEOUT.total_seconds())


def store_at(port):
    return dist.TCPStore(LOOPBACK, port, timeout=TIMEOUT)


def join(store, rank, size, transport):
    os.environ["MESHCCL_TRANSPORT"] = transport
    dist.init_process_group("meshccl", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
