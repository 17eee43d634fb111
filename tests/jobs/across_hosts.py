"""One rank of test_hosts.py's job, under torchrun. Writes what it saw into the given folder."""

import json
import os
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

import meshccl
from meshccl._calls import _backend_of
from support import emulated_gpu
from support.reference import assert_same, check_collective, values_of
from support.training import check_training

on_gpu = "EMULATED_GPU_FAULT" in os.environ
me = types.SimpleNamespace(device=emulated_gpu.install() if on_gpu else torch.device("cpu"))
dist.init_process_group("meshccl")
rank, size = dist.get_rank(), dist.get_world_size()

for collective in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "gather"):
    for spec in meshccl.algorithms(collective, size):
        with meshccl.algorithm(spec):
            for count in (3, 300_001):
                check_collective(me, collective, count, root=size - 1)

received = torch.empty(100_000, device=me.device)
sending = dist.isend(values_of(rank, 100_000).to(me.device), (rank + 1) % size)
dist.recv(received, (rank - 1) % size)
sending.wait()
assert_same(received, values_of((rank - 1) % size, 100_000))

for parallel in ("ddp", "fsdp2"):
    check_training(parallel, rank, size, me.device)

check_collective(me, "all_reduce", 10)
seen = {
    "shared_memory": "memfd:meshccl" in Path("/proc/self/maps").read_text(),
    "cuda_path": _backend_of(None).cuda_path(),
    "algorithm": meshccl.history()[-1].algorithm,
}
(Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
