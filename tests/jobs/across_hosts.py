"""One rank of test_hosts.py's job, under torchrun. Writes what it saw into the given folder."""

import json
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist

from support.reference import check_collective

dist.init_process_group("meshccl")
for collective in ("all_reduce", "all_to_all"):
    check_collective(types.SimpleNamespace(device=torch.device("cpu")), collective, 300_001)

seen = {"shared_memory": "memfd:meshccl" in Path("/proc/self/maps").read_text()}
(Path(sys.argv[1]) / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
