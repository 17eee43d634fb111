"""Under torchrun: a rank is killed in mid-training, and the next workers resume from a checkpoint.

It ends without destroying its group, with a call in flight and a daemon thread waiting in another.
"""

import copy
import os
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import meshccl  # noqa: F401

STEPS = 6


def take_step(model, inputs):
    model.zero_grad()
    model(inputs).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad


dist.init_process_group("meshccl")
rank, checkpoint = dist.get_rank(), Path(sys.argv[1], "checkpoint")
torch.manual_seed(0)
batches, model = torch.randn(STEPS, 2, 5, 4), torch.nn.Linear(4, 4)
alone = copy.deepcopy(model)
for batch in batches:
    take_step(alone, batch)

first = 0
if checkpoint.exists():
    first, state = torch.load(checkpoint)
    model.load_state_dict(state)
parallel = DistributedDataParallel(model)
for step in range(first, STEPS):
    if first == 0 and step == 3 and rank == 1:
        torch.save((step, model.state_dict()), checkpoint)
        os.kill(os.getpid(), signal.SIGKILL)
    take_step(parallel, batches[step, rank])

torch.testing.assert_close(model.state_dict(), alone.state_dict())
if rank == 0:
    print(f"resumed at step {first} and matches one process")
threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - rank), daemon=True).start()
dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda done: done.value())
