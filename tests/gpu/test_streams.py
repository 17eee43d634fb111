"""CUDA calls are ordered on streams, and a kernel that cannot finish gives up."""

import datetime

import pytest
import torch
import torch.distributed as dist

from meshccl._loader import native
from support.emulated_gpu import stall_current_stream
from support.ranks import run_ranks
from support.reference import all_gather_flat, assert_same, check_collective


def call_before_the_peer(me):
    signal = dist.new_group()
    check_collective(me, "all_reduce", 1)
    vectors = [me.filled(1, count) for count in (10, 1 << 20)]
    if me.rank == 1:
        dist.barrier(signal)
    for vector in vectors:
        dist.all_reduce(vector)
    if me.rank == 0:
        assert not torch.accelerator.current_stream().query()
        dist.barrier(signal)
    for vector in vectors:
        assert_same(vector, torch.full((len(vector),), 2.0))


def test_a_blocking_call_does_not_block_the_host(gpu_route):
    run_ranks(call_before_the_peer, 2, route=gpu_route)


def produce_late_and_consume_early(me):
    check_collective(me, "all_reduce", 1)
    for is_async in (False, True):
        for slow in range(me.size):
            source, vector, result = me.filled(me.rank + 1), me.filled(-1), me.filled(-1)
            with torch.Stream(me.device.type):
                if me.rank == slow:
                    stall_current_stream(me.device, 100)
                vector.copy_(source)
                work = dist.all_reduce(vector, async_op=is_async)
                if is_async:
                    work.wait()
                result.copy_(vector)
                assert_same(result, torch.full((1000,), 3.0))


def test_a_call_is_ordered_on_the_callers_stream(gpu_route):
    run_ranks(produce_late_and_consume_early, 2, route=gpu_route)


def overwrite_an_input_after_its_future(me):
    check_collective(me, "all_reduce", 1)
    blocker, vector, later = me.filled(0), me.filled(1), me.filled(100)
    if me.rank == 0:
        stall_current_stream(me.device, 200)
    dist.all_reduce(blocker, async_op=True)
    dist.reduce(vector, 0, async_op=True).get_future().wait()
    if me.rank == 0:
        assert_same(vector, torch.full((1000,), 2.0))
    vector.copy_(later)


def test_a_future_orders_the_stream_even_on_a_rank_with_no_output(gpu_route):
    run_ranks(overwrite_an_input_after_its_future, 2, route=gpu_route)


def hop_between_streams(me):
    check_collective(me, "all_reduce", 1)
    vectors = [me.filled(step) for step in range(6)]
    streams = [torch.Stream(me.device.type) for _ in range(2)]
    for step, vector in enumerate(vectors):
        with streams[step % 2]:
            if step % 2 == me.rank:
                stall_current_stream(me.device, 30)
            dist.all_reduce(vector)
    for stream in streams:
        stream.synchronize()
    assert [vector[0].item() for vector in vectors] == [2.0 * step for step in range(6)]


def test_calls_from_several_streams_do_not_overlap(gpu_route):
    run_ranks(hop_between_streams, 2, route=gpu_route)


def free_an_input_in_flight(me):
    check_collective(me, "all_reduce", 1)
    blocker, whole, source = me.filled(0), me.filled(-1, 2000), me.filled(me.rank)
    if me.rank == 1:
        stall_current_stream(me.device, 200)
    dist.all_reduce(blocker, async_op=True)
    all_gather_flat(whole, source, async_op=True)
    del source
    me.filled(99)  # which may reuse its memory
    dist.barrier()
    assert_same(whole, torch.tensor([0.0, 1.0]).repeat_interleave(1000))


def test_an_input_outlives_its_owner_until_the_call_is_over(gpu_route):
    run_ranks(free_an_input_in_flight, 2, route=gpu_route)


def give_up(me, how, count):
    done = dist.new_group()
    check_collective(me, "all_reduce", 1)
    dist.barrier()
    if how == "timeout":
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.5))
    if me.rank == 0 or how == "mismatch":
        vector = me.filled(1, count + me.rank)
        dist.all_reduce(vector)
        if how == "abort":
            dist.group.WORLD.abort()
        assert vector.cpu().isnan().all(), "nothing may train on a failed call's output"
        message = {
            "timeout": "on rank 0 timed out waiting for rank 1",
            "mismatch": r"met a different call from rank \d",
            "abort": "rank 0 aborted",
        }[how]
        with pytest.raises(dist.DistBackendError, match=message):
            dist.all_reduce(vector)
    dist.barrier(done)
    check_collective(me, "all_reduce", 10, group=done)  # the GPU is still usable


@pytest.mark.parametrize("count", [100, 100_000], ids=["small", "bulk"])
@pytest.mark.parametrize("how", ["timeout", "mismatch", "abort"])
def test_a_kernel_gives_up_and_poisons_its_output(gpu_route, how, count):
    run_ranks(give_up, 2, how, count, route=gpu_route)


def leave_with_a_kernel_waiting(me):
    check_collective(me, "all_reduce", 1)
    if me.rank == 0:
        dist.all_reduce(me.filled(1))
        native.close_all_groups()  # as when the interpreter exits
        return
    with pytest.raises(dist.DistBackendError, match="rank 0 left the group with a call pending"):
        dist.barrier()


def test_a_rank_can_exit_while_its_kernel_waits_for_a_peer(gpu_route):
    run_ranks(leave_with_a_kernel_waiting, 2, route=gpu_route)


def fail_to_set_up(me, message):
    with pytest.raises(dist.DistBackendError, match=message):
        dist.all_reduce(me.filled(1))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no_peer_access", "need peer access"), ("out_of_memory", "cuMemAlloc.*out of memory")],
)
def test_a_driver_error_at_set_up_is_explained(fault, message):
    environment = {"EMULATED_GPU_FAULT": fault}
    run_ranks(fail_to_set_up, 2, message, route="emulated-peer", environment=environment)


def replay_a_graph(me):
    vectors = [me.filled(1, count) for count in (10, 1 << 18)]
    dist.all_reduce(vectors[0].clone(), async_op=True).wait()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(vectors[0])
        dist.all_reduce(vectors[1], async_op=True).wait()
    for _ in range(3):
        graph.replay()
    assert [vector[-1].item() for vector in vectors] == [8.0, 8.0]


@pytest.mark.skipif(torch.cuda.device_count() == 0, reason="no real GPU")
def test_calls_replay_from_a_graph():
    run_ranks(replay_a_graph, 2, route="cuda-peer")
