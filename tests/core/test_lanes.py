"""Both executors run schedules that have several lanes."""

import os
import subprocess

import pytest

from support import build


@pytest.mark.parametrize("route", ["shm", "tcp", "emulated"])
@pytest.mark.parametrize("ranks", [2, 5])
def test_two_rings_at_once_sum_rightly(route, ranks, tmp_path):
    tool = build.built("lanes_tool")
    driver = [build.EMULATED_DRIVER] if route == "emulated" else []
    environment = {**os.environ, "MESHCCL_TRANSPORT": "tcp" if route == "tcp" else "shm"}
    processes = [
        subprocess.Popen(
            [tool, str(rank), str(ranks), tmp_path, *driver],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    wrong_sums = [process.communicate()[0].strip() for process in processes]
    assert wrong_sums == ["0"] * ranks
