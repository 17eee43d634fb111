"""A training job, and the same job in one process to compare it with."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 4


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(17, 301), nn.Tanh(), nn.Linear(301, 211), nn.Tanh(), nn.Linear(211, 5)
    )


def train(model, ranks, device):
    """On the batches of all of `ranks`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for step in range(STEPS):
        generators = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
        batch = torch.cat([torch.randn(4, 22, generator=generator) for generator in generators])
        inputs, targets = (part.contiguous().to(device) for part in batch.split([17, 5], dim=1))
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()


def check_training(parallel, rank, size, device, mesh_shape=None):
    if parallel == "ddp":
        model = make_model(seed=rank).to(device)  # DDP starts by broadcasting rank 0's
        train(DistributedDataParallel(model, bucket_cap_mb=0.01), [rank], device)
        weights = [weight.detach().cpu() for weight in model.parameters()]
    else:
        model = make_model(seed=0).to(device)
        shape = mesh_shape or (size,)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("a", "b")[: len(shape)])
        for module in [*model[::2], model]:
            fully_shard(module, mesh=mesh)
        train(model, [rank], device)
        weights = [weight.detach().full_tensor().cpu() for weight in model.parameters()]

    alone = make_model(seed=0)
    train(alone, range(size), "cpu")
    torch.testing.assert_close(weights, [weight.detach() for weight in alone.parameters()])
