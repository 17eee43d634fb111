"""DTensors and compiled functional collectives give what plain tensors give in one process."""

import itertools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import meshccl
from support.ranks import run_ranks
from support.reference import assert_same, reduced, values_of

PLACEMENTS = [Replicate(), Shard(0), Shard(1)]


def matrix_of(seed, rows=7, columns=5):
    """No number of ranks here divides its sides."""
    return values_of(seed, rows * columns, high=10).view(rows, columns)


def redistribute(me):
    mesh, whole = init_device_mesh("cpu", (me.size,)), matrix_of(0)
    for before, after in itertools.product(PLACEMENTS, repeat=2):
        spread = distribute_tensor(matrix_of(me.rank), mesh, [before])  # rank 0's
        own = whole.chunk(me.size, after.dim)[me.rank] if after.is_shard() else whole
        assert_same(spread.redistribute(mesh, [after]).to_local(), own, f"{before} to {after}")

    parts = [matrix_of(rank) for rank in range(me.size)]
    for op, after in itertools.product(["SUM", "MAX"], PLACEMENTS):
        partial = DTensor.from_local(parts[me.rank], mesh, [Partial(op.lower())])
        result = partial.redistribute(mesh, [after]).full_tensor()
        assert_same(result, reduced(parts, op), f"{op} to {after}")


def test_every_redistribution(cpu_route):
    run_ranks(redistribute, 3, route=cpu_route)


def multiply_on_a_grid(me):
    mesh = init_device_mesh("cpu", (2, 2))
    plain = [matrix_of(0).requires_grad_(), matrix_of(1, 5, 9).requires_grad_()]
    spread = [distribute_tensor(matrix, mesh, [Shard(0), Shard(1)]) for matrix in plain]
    losses = [(left @ right).square().sum() for left, right in (spread, plain)]
    for loss in losses:
        loss.backward()
    assert_same(losses[0].full_tensor(), losses[1], "the loss")
    for ours, theirs in zip(spread, plain, strict=True):
        assert_same(ours.grad.full_tensor(), theirs.grad, "a gradient")


def test_a_product_and_its_gradients_on_a_grid(cpu_route):
    run_ranks(multiply_on_a_grid, 4, route=cpu_route)


def chain_collectives(vector):
    world = dist.group.WORLD
    summed = functional.all_reduce(vector * 2, "sum", world)
    gathered = functional.all_gather_tensor(vector + 1, 0, world)
    part = functional.reduce_scatter_tensor(vector * summed, "max", 0, world)
    swapped = functional.all_to_all_single(vector - 1, None, None, world)
    in_place = vector.clone()
    dist.all_reduce(in_place)  # which dynamo rewrites as a functional one
    return summed, gathered, part, swapped, in_place


def run_compiled(me):
    compiled = torch.compile(chain_collectives, backend="aot_eager", fullgraph=True)
    own_part = slice(4 * me.rank, 4 * me.rank + 4)
    for call in range(2):
        vectors = [values_of(10 * call + rank, 4 * me.size) for rank in range(me.size)]
        total = reduced(vectors)
        expected = (
            2 * total,
            torch.cat(vectors) + 1,
            (reduced(vectors, "MAX") * 2 * total)[own_part],
            torch.cat([vector[own_part] for vector in vectors]) - 1,
            total,
        )
        torch.testing.assert_close(compiled(vectors[me.rank]), expected, rtol=0, atol=0)
    return sorted(call.collective for call in meshccl.history())


def test_functional_collectives_under_torch_compile():
    each_call = ["all_gather", "all_reduce", "all_reduce", "all_to_all", "reduce_scatter"]
    assert run_ranks(run_compiled, 2) == [sorted(2 * each_call)] * 2
