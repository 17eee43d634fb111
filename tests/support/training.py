"""A training job, and the same job in one process to compare it with."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

STEPS = 4
ALL_STEPS = range(STEPS)


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(17, 301), nn.Tanh(), nn.Linear(301, 211), nn.Tanh(), nn.Linear(211, 5)
    )


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)


def batch_of(step, ranks, device="cpu"):
    """The inputs and targets of all of `ranks`."""
    generators = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
    batch = torch.cat([torch.randn(4, 22, generator=generator) for generator in generators])
    return [part.contiguous().to(device) for part in batch.split([17, 5], dim=1)]


def squared_error(outputs, targets):
    return (outputs - targets).square().mean()


def loss_of(model, step, ranks, device="cpu"):
    inputs, targets = batch_of(step, ranks, device)
    return squared_error(model(inputs), targets)


def each_step(optimizer, steps=ALL_STEPS):
    """The loop's body makes the gradients."""
    for step in steps:
        optimizer.zero_grad()
        yield step
        optimizer.step()


def train(model, ranks, device="cpu", optimizer=None, steps=ALL_STEPS):
    for step in each_step(optimizer or make_optimizer(model), steps):
        loss_of(model, step, ranks, device).backward()


def trained_alone(size, steps=ALL_STEPS):
    model = make_model(seed=0)
    train(model, range(size), steps=steps)
    return model


def shard(model, device, mesh_shape, **options):
    """With FSDP2; as HSDP if the mesh has two dimensions."""
    mesh = init_device_mesh(device.type, mesh_shape, mesh_dim_names=("a", "b")[: len(mesh_shape)])
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def weights_of(model):
    weights = [weight.detach() for weight in model.parameters()]
    return [(part.full_tensor() if isinstance(part, DTensor) else part).cpu() for part in weights]


def assert_same_weights(model, alone):
    torch.testing.assert_close(weights_of(model), weights_of(alone))


def check_training(parallel, rank, size, device, mesh_shape=None):
    if parallel == "ddp":
        model = make_model(seed=rank).to(device)  # DDP starts by broadcasting rank 0's
        model = DistributedDataParallel(model, bucket_cap_mb=0.01)
    else:
        model = shard(make_model(seed=0).to(device), device, mesh_shape or (size,))
    train(model, [rank], device)
    assert_same_weights(model, trained_alone(size))
