"""Training with sharded state ends with the weights that one process gets."""

import copy
import math

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

from support.ranks import run_ranks
from support.training import (
    assert_same_weights,
    batch_of,
    each_step,
    make_model,
    make_optimizer,
    shard,
    squared_error,
    train,
)


def shard_the_optimizer(me, as_bucket_view):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, alone = DistributedDataParallel(make_model(seed=me.rank)), make_model(seed=0)
    whole = make_optimizer(alone)
    sharded = ZeroRedundancyOptimizer(
        model.parameters(), type(whole), parameters_as_bucket_view=as_bucket_view, **whole.defaults
    )
    train(model, [me.rank], optimizer=sharded)
    train(alone, range(me.size), optimizer=whole)
    assert_same_weights(model, alone)

    sharded.consolidate_state_dict(to=1)
    if me.rank == 1:
        torch.testing.assert_close(sharded.state_dict()["state"], whole.state_dict()["state"])


@pytest.mark.parametrize(("route", "as_bucket_view"), [("shm", False), ("tcp", True)])
def test_zero_redundancy_optimizer(route, as_bucket_view):
    run_ranks(shard_the_optimizer, 3, as_bucket_view, route=route)


def loss_in_bfloat16(model, step, rank):
    inputs, targets = batch_of(step, [rank])
    return squared_error(model(inputs.bfloat16()), targets)


def train_alone_in_bfloat16(model, mesh_shape, reduce_dtype):
    for step in each_step(make_optimizer(model)):
        rounded = copy.deepcopy(model).bfloat16()
        by_rank = [
            torch.autograd.grad(loss_in_bfloat16(rounded, step, rank), list(rounded.parameters()))
            for rank in range(math.prod(mesh_shape))
        ]
        for weight, *gradients in zip(model.parameters(), *by_rank, strict=True):
            mean = torch.stack(gradients).to(reduce_dtype).unflatten(0, mesh_shape)
            for dimension in reversed(range(len(mesh_shape))):  # the shards, then the replicas
                mean = mean.mean(dimension)
            weight.grad = mean.float()


def mix_precisions(me, mesh_shape, reduce_dtype):
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)
    model = shard(make_model(seed=0), me.device, mesh_shape, mp_policy=policy)
    for step in each_step(make_optimizer(model)):
        loss_in_bfloat16(model, step, me.rank).backward()

    alone = make_model(seed=0)
    train_alone_in_bfloat16(alone, mesh_shape, reduce_dtype)
    assert_same_weights(model, alone)


# Two ranks along each dimension, so that sums round in one way.
@pytest.mark.parametrize("mesh_shape", [(2,), (2, 2)], ids=["fsdp2", "hsdp"])
@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_mixed_precision(cpu_route, mesh_shape, reduce_dtype):
    run_ranks(mix_precisions, math.prod(mesh_shape), mesh_shape, reduce_dtype, route=cpu_route)
