"""torchrun on two hosts, which are network namespaces that the test makes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import build

TESTS = Path(__file__).parent

# From the ranges kept for documentation.
ADDRESSES = {"ipv4": ("192.0.2.{}", 24, []), "ipv6": ("2001:db8::{}", 64, ["nodad"])}


def ip(*arguments):
    return subprocess.run(["ip", *arguments], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def hosts():
    names = [f"meshccl-{os.getpid()}-{index}" for index in range(2)]
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    made = []
    try:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError:
                pytest.skip("needs the right to make network namespaces")
            made.append(name)
        peer = ["peer", "name", "wire", "netns", names[1]]
        ip("-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        for name in names:
            for interface in ("lo", "wire"):
                ip("-n", name, "link", "set", interface, "up")
        yield names
    finally:
        for name in made:
            ip("netns", "delete", name)


def torchrun(hosts, family, ranks_per_host, folder, **variables):
    """Returns each host's exit status and output."""
    pattern, prefix, flags = ADDRESSES[family]
    environment = {**os.environ, "PYTHONPATH": str(TESTS), **variables}
    del environment["GLOO_SOCKET_IFNAME"]
    launchers = []
    for index, host in enumerate(hosts):
        address = f"{pattern.format(index + 1)}/{prefix}"
        ip("-n", host, "address", "add", address, "dev", "wire", *flags)
    for index, host in enumerate(hosts):
        command = ["ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"]
        command += [
            "--nnodes=2",
            f"--node-rank={index}",
            f"--nproc-per-node={ranks_per_host[index]}",
        ]
        command += [
            f"--master-addr={pattern.format(1)}",
            TESTS / "jobs" / "across_hosts.py",
            folder,
        ]
        with (folder / f"{host}.log").open("w") as log:
            launchers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    try:
        statuses = [launcher.wait(timeout=200) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()  # which ends its ranks
            launcher.wait()
    return statuses, "".join((folder / f"{host}.log").read_text() for host in hosts)


@pytest.mark.parametrize(
    ("family", "ranks_per_host", "shared_memory"),
    [("ipv4", (2, 2), [True] * 4), ("ipv6", (1, 2), [False, True, True])],
)
def test_one_group_mixes_shared_memory_and_tcp(
    hosts, family, ranks_per_host, shared_memory, tmp_path
):
    statuses, output = torchrun(hosts, family, ranks_per_host, tmp_path)
    assert statuses == [0, 0], output
    seen = [json.loads(file.read_text()) for file in sorted(tmp_path.glob("*.json"))]
    assert [rank["shared_memory"] for rank in seen] == shared_memory
    (wire,) = json.loads(ip("-n", hosts[0], "-json", "-statistics", "link", "show", "wire"))
    assert wire["stats64"]["tx"]["bytes"] > 10 << 20


@pytest.mark.parametrize(("fault", "path"), [("", "nccl"), ("no_nccl", "staged")])
def test_cuda_tensors_cross_hosts_by_nccl_or_else_through_the_host(hosts, fault, path, tmp_path):
    build.built("emulated_device")
    statuses, output = torchrun(hosts, "ipv4", (2, 1), tmp_path, EMULATED_GPU_FAULT=fault)
    assert statuses == [0, 0], output
    seen = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    taken = [(rank["cuda_path"], rank["algorithm"] == "nccl") for rank in seen]
    assert taken == [(path, path == "nccl")] * 3


def test_shared_memory_cannot_be_forced_across_hosts(hosts, tmp_path):
    statuses, output = torchrun(hosts, "ipv4", (1, 1), tmp_path, MESHCCL_TRANSPORT="shm")
    assert 0 not in statuses
    assert "MESHCCL_TRANSPORT is shm, but rank 1 is on another host" in output
