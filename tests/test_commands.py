"""`meshccl bench` and the examples, run as users run them."""

import json
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from meshccl._workloads import COLLECTIVES, DTYPES, OPS, Case, Workload
from support.build import ROOT
from support.commands import meshccl_command
from support.ranks import run_ranks

TRAIN = ROOT / "examples" / "train.py"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def python(*arguments, status=0):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result.stdout if status == 0 else result.stderr


def test_bench_compares_backends_and_prints_json():
    flags = ["-b", "1K", "-e", "16K", "-f", "4", "-n", "2", "--ranks", "3", "--json"]
    flags += ["--backend", "meshccl,gloo", "--algorithm", "ring"]
    report = json.loads(python("-m", "meshccl", "bench", "all_reduce", *flags))
    assert (report["version"], report["ranks"]) == (1, 3)
    assert [(row["size"], row["backend"], row["algorithm"]) for row in report["results"]] == [
        (size, *contender)
        for size in (1024, 4096, 16384)
        for contender in (("meshccl", "ring"), ("gloo", None))
    ]
    for row in report["results"]:
        assert row["wrong"] == 0
        assert row["busbw_gbps"] == pytest.approx(row["size"] / row["time_us"] / 1e3 * 4 / 3)


def test_bench_prints_a_table_under_torchrun():
    bench = ["-m", "meshccl", "bench", "all_gather", "-b", "64", "-e", "64", "-d", "half"]
    lines = python(*TORCHRUN, "--nproc-per-node=2", *bench).splitlines()
    (row,) = [line.split() for line in lines if not line.startswith("#")]
    assert row[:5] + row[8:10] == ["64", "16", "half", "none", "-1", "0", "meshccl"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-b", "lots"], "'lots' is no size"),
        (["--algorithm", "tree"], "tree does not implement all_reduce"),
        (["--backend", "glue"], "no backend 'glue'"),
    ],
)
def test_bench_refuses_bad_flags_without_a_traceback(flags, message):
    assert message in meshccl_command("bench", "all_reduce", *flags, status=2)


def count_wrong_results(me):
    cases = [Case(collective, "float", "sum", 1) for collective in COLLECTIVES]
    cases += [Case("all_reduce", dtype, op, 0) for dtype in DTYPES for op in OPS]
    for case in cases:
        workload = Workload(case, 4000, me.device)
        assert workload.count_wrong(dist.group.WORLD) == 0, case
        workload.call = lambda _group: lambda: None
        wrong = torch.tensor(workload.count_wrong(dist.group.WORLD))
        dist.all_reduce(wrong)
        assert wrong > 0 or case.collective == "barrier", case


def test_benchs_check_passes_right_results_and_catches_a_call_that_did_nothing():
    run_ranks(count_wrong_results, 3)


@pytest.mark.parametrize(
    "launch",
    [[TRAIN], [*TORCHRUN, "--nproc-per-node=2", TRAIN, "--parallel=fsdp2", "--data", TRAIN]],
    ids=["ddp", "fsdp2-torchrun"],
)
def test_the_example_learns_as_the_stock_backend_does(launch):
    output = python(*launch, "--steps=20")
    rows = re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    ours, theirs = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(theirs, abs=0.01)
    assert re.search(r"step time: meshccl [\d.]+ ms, (gloo|nccl) [\d.]+ ms", output)


def test_the_example_explains_a_missing_file(tmp_path):
    assert "No such file" in python(TRAIN, "--data", tmp_path / "none.txt", status=2)


def test_the_matrix_vector_example_is_right_with_uneven_pieces():
    example = ROOT / "examples" / "matrix_vector.py"
    output = python(example, "--ranks=8", "--size=101", "--algorithm=hamiltonian")
    assert "on a grid of 2 x 4 ranks" in output
    assert output.count(" hamiltonian\n") == 2
    assert float(output.split()[-1]) < 1e-12
