"""Two hosts on one machine: network namespaces, joined by an interface called `wire`."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

INTERFACE = "wire"

# From the ranges kept for documentation.
ADDRESSES = {"ipv4": ("192.0.2.1", "192.0.2.2"), "ipv6": ("2001:db8::1", "2001:db8::2")}
_CLONE_NEWNET = 0x40000000


class UnavailableError(RuntimeError):
    pass


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], capture_output=True, check=True)


@contextlib.contextmanager
def two_hosts(family: str = "ipv4") -> Iterator[list[str]]:
    if shutil.which("ip") is None:
        raise UnavailableError("needs iproute2")
    names = [f"meshccl-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as made:
        for name in names:
            try:
                _ip("netns", "add", name)
            except subprocess.CalledProcessError:
                raise UnavailableError("needs the right to make network namespaces") from None
            made.callback(_ip, "netns", "delete", name)
        far_end = ["peer", "name", INTERFACE, "netns", names[1]]
        _ip("-n", names[0], "link", "add", INTERFACE, "type", "veth", *far_end)
        for name, address in zip(names, ADDRESSES[family], strict=True):
            prefix, *flags = ("24",) if family == "ipv4" else ("64", "nodad")
            _ip("-n", name, "address", "add", f"{address}/{prefix}", "dev", INTERFACE, *flags)
            for interface in ("lo", INTERFACE):
                _ip("-n", name, "link", "set", interface, "up")
        yield names


def enter(host: str) -> None:
    """Moves this thread, and those that it starts, onto that host."""
    with Path("/var/run/netns", host).open() as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter {host}")


def bytes_on_wire() -> int:
    """Both ways, as this host's interface has counted them."""
    for line in Path("/proc/thread-self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == INTERFACE:
            received, sent = counters.split()[0], counters.split()[8]
            return int(received) + int(sent)
    raise LookupError(f"this host has no interface {INTERFACE}")
