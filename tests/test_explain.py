"""Schedules and prices as users see them, against the closed forms of Chan et al."""

import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import meshccl
from meshccl._workloads import COLLECTIVES

RANK_COUNTS = [2, 3, 6, 7, 8, 12, 33]


def sent_by_rank(plan):
    sent = Counter()
    for messages in plan.rounds:
        for message in messages:
            sent[message.src] += message.nbytes
    return sent


def log2_up(ranks):
    return math.ceil(math.log2(ranks))


@pytest.mark.parametrize("ranks", RANK_COUNTS)
@pytest.mark.parametrize(
    ("collective", "phases"), [("all_gather", 1), ("reduce_scatter", 1), ("all_reduce", 2)]
)
def test_long_vector_algorithms_send_the_least_that_is_possible(collective, phases, ranks):
    rounds = {"ring": ranks - 1, "halving_doubling": log2_up(ranks), "direct": 1}
    for spec, count in rounds.items():
        plan = meshccl.explain(collective, ranks, 1000 * ranks, algorithm=spec)
        assert len(plan.rounds) == phases * count
        assert sent_by_rank(plan) == dict.fromkeys(range(ranks), phases * (ranks - 1) * 1000)


def test_a_mesh_has_a_ring_along_each_dimension_and_the_first_varies_fastest():
    plan = meshccl.explain("reduce_scatter", 12, 12_000, algorithm="mesh(dims=3x4)")
    assert [{message.nbytes for message in messages} for messages in plan.rounds] == (
        [{4000}] * 2 + [{1000}] * 3
    )
    for index, messages in enumerate(plan.rounds):
        for message in messages:
            assert (message.src // 3 == message.dst // 3) == (index < 2)
            assert (message.src % 3 == message.dst % 3) == (index >= 2)


def test_a_mesh_of_twos_is_halving_and_doubling():
    mesh = meshccl.explain("all_reduce", 8, 8000, algorithm="mesh(dims=2x2x2)")
    assert (
        mesh.rounds == meshccl.explain("all_reduce", 8, 8000, algorithm="halving_doubling").rounds
    )


@pytest.mark.parametrize(
    ("k", "sizes"),
    [
        (0, [16, 16, 16, 16]),
        (1, [8, 8, 8, 8, 8]),
        (2, [8, 4, 4, 4, 4, 8]),
        (3, [8, 4, 1, 1, 1, 1, 1, 1, 4, 8]),
    ],
)
def test_a_hybrid_cuts_the_vector_along_the_first_k_dimensions(k, sizes):
    plan = meshccl.explain("all_reduce", 16, 16, algorithm=f"mesh(dims=2x2x4, k={k})")
    assert [messages[0].nbytes for messages in plan.rounds] == sizes


@pytest.mark.parametrize(("ranks", "rounds"), [(1, 0), (2, 1), (8, 3), (6, 4), (7, 4)])
def test_recursive_doubling_exchanges_the_whole_vector(ranks, rounds):
    plan = meshccl.explain("all_reduce", ranks, 100, algorithm="recursive_doubling")
    assert len(plan.rounds) == rounds
    assert all(message.nbytes == 100 for messages in plan.rounds for message in messages)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_a_tree_scatters_from_any_root_in_log_rounds(ranks):
    for root in range(ranks):
        plan = meshccl.explain("scatter", ranks, 10 * ranks, algorithm="tree", root=root)
        assert len(plan.rounds) == log2_up(ranks)
        assert sent_by_rank(plan)[root] == 10 * (ranks - 1)


@pytest.mark.parametrize("ranks", [4, 8, 16, 64])
def test_prices_follow_chans_formulas(ranks):
    def seconds(collective, ranks, nbytes, spec):
        return meshccl.explain(collective, ranks, nbytes, algorithm=spec).seconds

    n = 1 << 24
    alpha = seconds("broadcast", 2, 0, "tree")
    n_beta = seconds("broadcast", 2, n, "tree") - alpha
    n_gamma = seconds("reduce", 2, n, "tree") - alpha - n_beta
    assert min(alpha, n_beta, n_gamma) > 0

    log, share = math.log2(ranks), (ranks - 1) / ranks
    formulas = {
        ("broadcast", "tree"): log * (alpha + n_beta),
        ("reduce", "tree"): log * (alpha + n_beta + n_gamma),
        ("scatter", "tree"): log * alpha + share * n_beta,
        ("all_gather", "ring"): (ranks - 1) * alpha + share * n_beta,
        ("reduce_scatter", "halving_doubling"): log * alpha + share * (n_beta + n_gamma),
        ("all_reduce", "recursive_doubling"): log * (alpha + n_beta + n_gamma),
        ("all_reduce", "ring"): 2 * (ranks - 1) * alpha + share * (2 * n_beta + n_gamma),
    }
    for (collective, spec), formula in formulas.items():
        assert seconds(collective, ranks, n, spec) == pytest.approx(formula), (collective, spec)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("ranks", [2, 7, 8, 16])
@pytest.mark.parametrize("nbytes", [8, 1 << 14, 1 << 28])
def test_the_choice_is_the_cheapest_of_the_plain_algorithms(device, ranks, nbytes):
    for collective in COLLECTIVES:
        chosen = meshccl.explain(collective, ranks, nbytes, device=device)
        specs = meshccl.algorithms(collective, ranks, device=device)
        assert chosen.algorithm in specs
        for spec in (spec for spec in specs if not spec.startswith(("mesh", "nccl"))):
            other = meshccl.explain(collective, ranks, nbytes, algorithm=spec, device=device)
            assert chosen.seconds <= other.seconds * (1 + 1e-9)


def test_short_and_long_vectors_get_different_algorithms():
    short, long = (meshccl.explain("all_reduce", 256, nbytes) for nbytes in (8, 1 << 30))
    assert len(short.rounds) == 8
    assert sent_by_rank(long)[0] == 2 * 255 * (1 << 22)


def test_every_factoring_and_every_k_is_listed():
    meshes = {spec for spec in meshccl.algorithms("all_reduce", 6) if spec.startswith("mesh")}
    expected = {"mesh(dims=6)", "mesh(dims=6, k=0)"}
    for dims in ("2x3", "3x2"):
        expected |= {f"mesh(dims={dims}{k})" for k in ("", ", k=1", ", k=0")}
    assert meshes == expected


@pytest.mark.parametrize(
    ("typed", "spelled"),
    [
        (" ring() ", "ring"),
        ("mesh( k = 1,dims = 2 x 4 )", "mesh(dims=2x4, k=1)"),
        ("mesh(dims=2x4, k=2)", "mesh(dims=2x4)"),
        ("mesh", "mesh(dims=4x2)"),
        ("direct(shots=2)", "direct"),
    ],
)
def test_a_spec_has_one_spelling(typed, spelled):
    assert meshccl.explain("all_reduce", 8, 64, algorithm=typed).algorithm == spelled


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "no name"),
        ("rign", "unknown algorithm 'rign'; choose one of ring"),
        ("ring(k=1)", "no parameter 'k'"),
        ("mesh(dims=2x4", "does not end with"),
        ("mesh(2x4)", "is not key=value"),
        ("mesh(dims=2x4, dims=8)", "given twice"),
        ("mesh(dims=2xx4)", "whole numbers"),
        ("mesh(dims=-2x-4)", "whole numbers"),
        ("mesh(dims=99999999999)", "whole numbers"),
        ("mesh(dims=0x8)", "cannot be 0"),
        ("mesh(k=1)", "k needs dims"),
        ("mesh(dims=2x4, k=3)", "k is from 0 to 2"),
        ("direct(shots=3)", "shots is 1 or 2"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(spec, message):
    with pytest.raises(ValueError, match=message):
        meshccl.algorithm(spec)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"collective": "allreduce"}, "unknown collective 'allreduce'; choose one of all_reduce"),
        ({"ranks": 0}, "1 to 32768 ranks"),
        ({"ranks": 1 << 40}, "ranks is"),
        ({"nbytes": -1}, "nbytes is -1"),
        ({"root": 8}, "root 8 is not in the group"),
        ({"device": "tpu"}, "choose 'cpu' or 'cuda'"),
        ({"algorithm": "tree"}, "tree does not implement all_reduce"),
        ({"algorithm": "mesh(dims=3x3)"}, "needs 9 ranks, but the group has 8"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        meshccl.explain(**{"collective": "all_reduce", "ranks": 8, "nbytes": 8, **arguments})


@settings(derandomize=True, database=None, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"(),= x01248-", "mesh(", "direct", "dims=", "k=", "shots="])))
def test_any_text_is_refused_or_has_a_spelling_that_reads_back(pieces):
    try:
        plan = meshccl.explain("all_reduce", 8, 64, algorithm="".join(pieces))
    except ValueError:
        return
    assert meshccl.explain("all_reduce", 8, 64, algorithm=plan.algorithm) == plan
