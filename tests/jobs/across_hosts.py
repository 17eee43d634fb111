"""One rank of test_hosts.py's job, under torchrun. Writes what it saw into the given folder."""

import json
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

import meshccl
from support.reference import assert_same, check_collective, values_of
from support.training import check_training

dist.init_process_group("meshccl")
rank, size = dist.get_rank(), dist.get_world_size()
me = types.SimpleNamespace(device=torch.device("cpu"))

for collective in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "gather"):
    for spec in meshccl.algorithms(collective, size):
        with meshccl.algorithm(spec):
            for count in (3, 300_001):
                check_collective(me, collective, count, root=size - 1)

received = torch.empty(100_000)
sending = dist.isend(values_of(rank, 100_000), (rank + 1) % size)
dist.recv(received, (rank - 1) % size)
sending.wait()
assert_same(received, values_of((rank - 1) % size, 100_000))

for parallel in ("ddp", "fsdp2"):
    check_training(parallel, rank, size, me.device)

seen = {"shared_memory": "memfd:meshccl" in Path("/proc/self/maps").read_text()}
(Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
