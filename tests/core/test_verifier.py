import subprocess

import pytest

import meshccl
from meshccl._workloads import COLLECTIVES
from support.build import built


def verify_tool(*arguments):
    result = subprocess.run(
        [built("verify_tool"), *arguments], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, f"{result.stdout.splitlines()[-1:]}: {result.stderr}"
    return result.stdout.splitlines()


@pytest.mark.parametrize("ranks", range(1, 34))
def test_every_algorithm_passes_the_verifier(ranks):
    offered = [f"{name} {spec}" for name in COLLECTIVES for spec in meshccl.algorithms(name, ranks)]
    assert verify_tool("all", str(ranks)) == offered


@pytest.mark.parametrize("seed", range(24))
def test_every_algorithm_passes_it_on_uneven_hosts_with_ranks_in_any_order(seed):
    assert "all_reduce mesh(rows=sockets)" in verify_tool("placed", str(seed))


@pytest.mark.parametrize(
    ("mistake", "flaw"),
    [
        ("nothing", "none"),
        ("wrong_block", "unmatched"),
        ("no_receiver", "unmatched"),
        ("no_sender", "deadlock"),
        ("receive_before_send", "deadlock"),
        ("two_messages", "deadlock"),
        ("send_to_self", "malformed"),
        ("round_short_on_one", "malformed"),
        ("too_many_peers", "malformed"),
        ("lanes_out_of_step", "malformed"),
        ("too_wide", "malformed"),
        ("block_not_held", "undefined"),
        ("false_reply", "malformed"),
        ("round_short_on_all", "missing"),
        ("leaky_barrier", "missing"),
        ("copy_for_reduce", "missing"),
        ("counted_twice", "duplicated"),
        ("operands_swapped", "order_differs"),
        ("two_writers", "race"),
        ("overwrites_while_sending", "race"),
        ("writes_input", "input_changed"),
        ("averaged_early", "misscaled"),
        ("not_premultiplied", "misscaled"),
    ],
)
def test_the_verifier_finds_a_planted_mistake(mistake, flaw):
    assert verify_tool("plant", mistake)[0] == flaw
