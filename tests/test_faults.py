"""Every wait ends. The groups' timeouts are long where something else should end the wait."""

import contextlib
import datetime
import os
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import meshccl
from support.ranks import run_ranks
from support.reference import check_collective

SHORT = datetime.timedelta(seconds=0.5)

CALLS = {
    "blocking": lambda: dist.all_reduce(torch.ones(1 << 20)),
    "work": lambda: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "future": lambda: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "send": lambda: dist.send(torch.ones(1 << 20), 0),
    "recv": lambda: dist.recv(torch.ones(4), 0),
}


def expect_failure(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
    with pytest.raises(dist.DistBackendError, match=message):  # a failed group stays failed
        dist.barrier()


def wait_for_an_absent_rank(me, call):
    done = dist.new_group()
    dist.group.WORLD.set_timeout(SHORT)
    if me.rank == 1:
        expect_failure(CALLS[call], r"(?=.*rank 0).*timed out after 0.5 s")
    dist.barrier(done)


@pytest.mark.parametrize("call", CALLS)
def test_a_call_times_out_and_names_the_absent_rank(cpu_route, call):
    run_ranks(wait_for_an_absent_rank, 2, call, route=cpu_route)


def join_without(me, absent):
    if me.rank != absent:
        with pytest.raises(dist.DistBackendError, match=f"waiting for rank {absent} to join"):
            me.join(seconds=3)


@pytest.mark.parametrize("absent", [0, 2])
def test_start_up_times_out_and_names_the_absent_rank(absent):
    run_ranks(join_without, 3, absent, joins=False)


def outlive_rank_0(me, call):
    if me.rank == 0:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    expect_failure(CALLS[call], "rank 0 has exited")


@pytest.mark.parametrize("call", CALLS)
def test_every_survivor_names_a_killed_rank(cpu_route, call):
    run_ranks(outlive_rank_0, 4, call, route=cpu_route, dying=[0])


def disagree(me, how):
    odd = me.rank == 1
    vector = torch.ones(8)

    def with_another_algorithm():
        with meshccl.algorithm("ring" if odd else "recursive_doubling"):
            dist.all_reduce(vector)

    call, message = {
        "size": (lambda: dist.all_reduce(torch.ones(9 if odd else 8)), "36 bytes of Float"),
        "far_size": (lambda: dist.all_reduce(torch.ones(1 << 22 if odd else 8)), "16777216 bytes"),
        "dtype": (lambda: dist.all_reduce(vector.int() if odd else vector), "32 bytes of Int"),
        "op": (
            lambda: dist.all_reduce(vector, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
            "MAX",
        ),
        "root": (lambda: dist.broadcast(vector, (me.rank + 1) % 3), r"root \d.*root \d"),
        "collective": (dist.barrier if odd else lambda: dist.all_reduce(vector), r"barrier\(\)"),
        "algorithm": (with_another_algorithm, "by ring"),
    }[how]
    done = dist.new_group()
    expect_failure(call, f"ranks disagree about call #1: .*{message}")
    dist.barrier(done)


@pytest.mark.parametrize(
    "how", ["size", "far_size", "dtype", "op", "root", "collective", "algorithm"]
)
def test_ranks_that_disagree_are_told_who_passed_what(cpu_route, how):
    run_ranks(disagree, 3, how, route=cpu_route)


def disagree_between_two(me, how):
    def splits():
        sent = [2, 2] if me.rank == 0 else [3, 2]
        dist.all_to_all_single(torch.ones(4), torch.ones(sum(sent)), [2, 2], sent)
        dist.barrier()

    def message():
        (dist.recv if me.rank == 0 else dist.send)(torch.ones(4 + me.rank), 1 - me.rank)
        dist.barrier()

    if how == "splits":
        expect_failure(splits, "rank 1 does not send the 8 bytes")
    else:
        expect_failure(message, "expects 16 bytes, but 20 were sent")


@pytest.mark.parametrize("how", ["splits", "message"])
def test_lengths_are_checked_pair_by_pair(cpu_route, how):
    run_ranks(disagree_between_two, 2, how, route=cpu_route)


def stop_waiting(me, how, call):
    done = dist.new_group()
    if me.rank == 1 and how == "abort":
        threading.Timer(0.2, dist.group.WORLD.abort).start()
        expect_failure(CALLS[call], "rank 1 aborted the group")
    if me.rank == 1 and how == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            CALLS[call]()
        dist.group.WORLD.abort()
    dist.barrier(done)


@pytest.mark.parametrize("how", ["abort", "interrupt"])
@pytest.mark.parametrize("call", ["blocking", "work", "recv"])
def test_abort_and_ctrl_c_end_a_wait(how, call):
    run_ranks(stop_waiting, 2, how, call)


def use_the_group_in_a_handler(me, number):
    sums = []

    def handler(*_):
        vector = torch.ones(1)
        dist.all_reduce(vector)
        sums.append(vector.item())

    def signal_and_release_the_peer():
        os.kill(os.getpid(), number)
        time.sleep(0.5)
        dist.barrier(released)

    released = dist.new_group()
    signal.signal(number, handler)
    if me.rank == 1:
        dist.barrier(released)
        if number != signal.SIGINT:
            dist.barrier()
            handler()
        return sums
    thread = threading.Timer(0.3, signal_and_release_the_peer)
    thread.start()
    refusal = pytest.raises(ValueError, match="from a SIGINT handler")
    with refusal if number == signal.SIGINT else contextlib.nullcontext():
        dist.barrier()
    thread.join()
    return sums


@pytest.mark.parametrize(("number", "sums"), [(signal.SIGUSR1, [2.0]), (signal.SIGINT, [])])
def test_a_signal_handler_that_uses_the_group_does_not_hang(number, sums):
    assert run_ranks(use_the_group_in_a_handler, 2, number) == [sums, sums]


def own_listening_ports():
    sockets = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(link.readlink()))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    listening = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return [int(row[1].split(":")[1], 16) for row in listening]


def get_visits_from_strangers(me):
    (port,) = own_listening_ports()
    with (
        socket.create_connection(("127.0.0.1", port)) as _silent,
        socket.create_connection(("127.0.0.1", port)) as noisy,
    ):
        noisy.sendall(bytes(1024))
        assert noisy.recv(1) == b""
        check_collective(me, "all_reduce", 1 << 20)


def test_a_stranger_on_our_port_is_dropped_and_holds_nobody_up():
    run_ranks(get_visits_from_strangers, 3, route="tcp")


def count_ports(_me):
    return len(own_listening_ports())


def test_a_group_on_one_host_opens_no_port():
    assert run_ranks(count_ports, 2) == [0, 0]
