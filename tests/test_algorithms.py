"""Every algorithm on real ranks, on every route, against plain torch."""

import time

import pytest
import torch
import torch.distributed as dist

import meshccl
from support.ranks import run_ranks
from support.reference import all_gather_flat, assert_same, check_collective
from support.routes import gpu_routes

RANK_COUNTS = [1, 2, 3, 6, 7, 8]
UNROOTED = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
ROOTED = ["broadcast", "reduce", "scatter", "gather"]


def element_counts(collective, size):
    """Empty, fewer than the ranks, indivisible, and enough for several passes on most routes."""
    is_whole = collective in ("all_reduce", "broadcast", "reduce")
    return [0, 1, 5, 1031, 700_001 if is_whole else 700_001 // size]


def run_every_algorithm(me, collectives):
    for collective in collectives:
        for spec in meshccl.algorithms(collective, me.size):
            for index, count in enumerate(element_counts(collective, me.size)):
                with meshccl.algorithm(spec):
                    check_collective(me, collective, count, root=(3 * index + 1) % me.size)
                assert meshccl.history()[-1].algorithm == spec


@pytest.mark.parametrize("size", RANK_COUNTS)
@pytest.mark.parametrize("collectives", [UNROOTED, ROOTED], ids=["unrooted", "rooted"])
@pytest.mark.parametrize("route", ["shm", "tcp", *gpu_routes("peer")])
def test_every_algorithm_gives_the_right_values(route, size, collectives):
    run_ranks(run_every_algorithm, size, collectives, route=route)


@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("route", gpu_routes("host", "shared", "nccl", "staged"))
def test_every_algorithm_gives_the_right_values_on_the_other_cuda_paths(route, size):
    run_ranks(run_every_algorithm, size, UNROOTED + ROOTED, route=route)


def outgrow_the_buffers(me):
    for collective, spec in (
        ("reduce_scatter", "ring"),
        ("all_reduce", "direct(shots=1)"),
        ("all_to_all", "direct"),
    ):
        with meshccl.algorithm(spec):
            check_collective(me, collective, 2_700_001)


@pytest.mark.parametrize("route", gpu_routes("shared", "nccl"))
def test_the_paths_with_long_messages_make_several_passes_too(route):
    run_ranks(outgrow_the_buffers, 3, route=route)


def test_the_kernels_are_right_with_as_many_threads_as_a_real_gpu_has():
    full_size = {"EMULATED_GPU_FULL_SIZE": "1"}
    run_ranks(run_every_algorithm, 3, ["all_reduce"], route="emulated-peer", environment=full_size)


def compare_bits(me):
    generator = torch.Generator().manual_seed(me.rank)
    for spec in meshccl.algorithms("all_reduce", me.size):
        for dtype in (torch.float32, torch.bfloat16):
            vector = torch.randn(1000, generator=generator).to(dtype)
            vector[:100] = 0.0 if me.rank % 2 else -0.0
            for op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG, dist.ReduceOp.MAX):
                result = vector.to(me.device, copy=True)
                with meshccl.algorithm(spec):
                    dist.all_reduce(result, op)
                bits = result.cpu().view(torch.uint8)
                everyones = bits.new_empty(me.size * len(bits))
                all_gather_flat(everyones, bits)
                assert_same(everyones, bits.repeat(me.size), spec)


@pytest.mark.parametrize("size", [3, 6])
def test_every_rank_gets_the_same_bits(route, size):
    run_ranks(compare_bits, size, route=route)


def time_barriers(me):
    spans = []
    for spec in meshccl.algorithms("barrier", me.size):
        for late in range(me.size):
            time.sleep(0.02 if me.rank == late else 0)
            entered = time.monotonic()
            with meshccl.algorithm(spec):
                dist.barrier()
            spans.append((entered, time.monotonic()))
    return spans


@pytest.mark.parametrize("size", [2, 5])
def test_nobody_leaves_a_barrier_before_all_have_entered(cpu_route, size):
    for spans in zip(*run_ranks(time_barriers, size, route=cpu_route), strict=True):
        assert max(entered for entered, _ in spans) <= min(left for _, left in spans)


def run_ahead(me):
    """Roots may run ahead of the others, until the channels are full."""
    for step in range(600):
        vector = torch.full((1 + step % 40,), float(step if me.rank == 0 else -1)).to(me.device)
        dist.broadcast(vector, 0)
        if me.rank > 0:
            assert_same(vector, torch.full((1 + step % 40,), float(step)))


def test_a_long_run_of_small_calls_stays_in_step(route):
    run_ranks(run_ahead, 3, route=route)
