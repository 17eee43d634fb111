"""Each of DDP's features ends with the weights that one process gets."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from support.ranks import run_ranks
from support.training import (
    assert_same_weights,
    batch_of,
    each_step,
    loss_of,
    make_model,
    make_optimizer,
    squared_error,
    train,
)


def replicated(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=0.01, **options)


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(17, 5) for _ in range(count))

    def forward(self, inputs, expert):
        return self.experts[expert](inputs)


def train_experts(model, ranks, count):
    for step in each_step(make_optimizer(model)):
        for rank in ranks:
            inputs, targets = batch_of(step, [rank])
            loss = squared_error(model(inputs, (step + rank) % count), targets)
            (loss / len(ranks)).backward()


def leave_parameters_unused(me):
    count = me.size + 2  # so that each step has experts that no rank uses
    model, alone = replicated(Experts(count), find_unused_parameters=True), Experts(count)
    train_experts(model, [me.rank], count)
    train_experts(alone, range(me.size), count)
    assert_same_weights(model, alone)


def test_unused_parameters(cpu_route):
    run_ranks(leave_parameters_unused, 3, route=cpu_route)


def accumulate(model, ranks, no_sync):
    for step in each_step(make_optimizer(model)):
        with no_sync():
            loss_of(model, 2 * step, ranks).backward()
        loss_of(model, 2 * step + 1, ranks).backward()


def accumulate_without_sync(me):
    model, alone = replicated(make_model(seed=0)), make_model(seed=0)
    accumulate(model, [me.rank], model.no_sync)
    accumulate(alone, range(me.size), contextlib.nullcontext)
    assert_same_weights(model, alone)


def test_no_sync(cpu_route):
    run_ranks(accumulate_without_sync, 3, route=cpu_route)


def run_out_of_inputs(me):
    steps_of_rank = [2, 5, 3]
    model, alone = replicated(make_model(seed=0)), make_model(seed=0)
    with model.join():
        train(model, [me.rank], steps=range(steps_of_rank[me.rank]))

    for step in each_step(make_optimizer(alone), range(max(steps_of_rank))):
        active = [rank for rank, steps in enumerate(steps_of_rank) if step < steps]
        (loss_of(alone, step, active) * len(active) / me.size).backward()
    assert_same_weights(model, alone)


def test_uneven_inputs(cpu_route):
    run_ranks(run_out_of_inputs, 3, route=cpu_route)


def make_bags(is_sparse):
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(50, 8, sparse=is_sparse), nn.Linear(8, 5))


def train_bags(model, ranks):
    for step in each_step(make_optimizer(model)):
        for rank in ranks:
            inputs, targets = batch_of(step, [rank])
            # Words repeat, and each rank has a different number of them.
            words = (inputs[:, : 2 + 3 * rank].abs() * 10).long()
            (squared_error(model(words), targets) / len(ranks)).backward()


def embed_sparsely(me):
    model, alone = replicated(make_bags(is_sparse=True)), make_bags(is_sparse=False)
    train_bags(model, [me.rank])
    train_bags(alone, range(me.size))
    assert model.module[0].weight.grad.is_sparse
    assert_same_weights(model, alone)


def test_sparse_embeddings(cpu_route):
    run_ranks(embed_sparsely, 3, route=cpu_route)


def compress_to_bfloat16(group, bucket):
    """Under torch's own name for it, DDP refuses the hook unless torch was built with NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def compress(me, hook, dtype):
    model, alone = replicated(make_model(seed=0)), make_model(seed=0)
    model.register_comm_hook(dist.group.WORLD, hook)
    train(model, [me.rank])

    weights = list(alone.parameters())
    for step in each_step(make_optimizer(alone)):
        by_rank = [torch.autograd.grad(loss_of(alone, step, [rank]), weights) for rank in (0, 1)]
        for weight, first, second in zip(weights, *by_rank, strict=True):
            weight.grad = (first.to(dtype) / 2 + second.to(dtype) / 2).float()
    assert_same_weights(model, alone)


@pytest.mark.parametrize(
    ("hook", "dtype"),
    [(default_hooks.fp16_compress_hook, torch.float16), (compress_to_bfloat16, torch.bfloat16)],
    ids=["fp16", "bf16"],
)
def test_compression_hooks(cpu_route, hook, dtype):
    run_ranks(compress, 2, hook, dtype, route=cpu_route)  # two, so that sums round in one way


def make_equal_layers(count):
    """Equal, so that no check of sizes could notice ranks that mix their buckets up."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(count)]
    return nn.Sequential(nn.Linear(17, 64), *layers, nn.Linear(64, 5)).double()


def train_in_doubles(model, ranks):
    for step in each_step(make_optimizer(model), range(10)):
        inputs, targets = batch_of(step, ranks)
        squared_error(model(inputs.double()), targets).backward()


def approximate(me):
    layers = 6
    model, alone = replicated(make_equal_layers(layers)), make_equal_layers(layers)
    # A gradient's rank is at most the number of samples, so this approximation loses nothing.
    samples = len(batch_of(0, range(me.size))[0])
    state = powerSGD_hook.PowerSGDState(None, samples, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    train_in_doubles(model, [me.rank])
    train_in_doubles(alone, range(me.size))

    compressed_buckets = [factor for factor in state.p_memory_dict.values() if factor.numel() > 0]
    assert len(compressed_buckets) == layers
    assert_same_weights(model, alone)


def test_power_sgd_with_several_buckets(cpu_route):
    run_ranks(approximate, 3, route=cpu_route)
