"""Every executor runs schedules that have several lanes."""

import os
import subprocess

import pytest

from support import build


@pytest.mark.parametrize("route", ["shm", "tcp", "peer", "shared", "nccl", "staged"])
@pytest.mark.parametrize("ranks", [2, 5])
def test_two_rings_at_once_sum_rightly(route, ranks, tmp_path):
    tool = build.built("lanes_tool")
    is_cpu = route in ("shm", "tcp")
    device = [] if is_cpu else ["gpu"]
    environment = {**os.environ, "MESHCCL_TRANSPORT" if is_cpu else "MESHCCL_CUDA_PATH": route}
    processes = [
        subprocess.Popen(
            [tool, str(rank), str(ranks), tmp_path, *device],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    wrong_sums = [process.communicate()[0].strip() for process in processes]
    assert wrong_sums == ["0"] * ranks
