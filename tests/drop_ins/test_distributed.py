import json
import os
import subprocess
import sys

import pytest
import torch
from drop_ins import on_each_rank

import fasterattn


@pytest.fixture(
    scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)], ids="{}-ranks".format
)
def failures(request, tmp_path_factory):
    """What each rank reports. One group runs all the checks, as starting it takes the longest."""
    folder = tmp_path_factory.mktemp("gloo")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-m", on_each_rank.__name__]
    processes = [
        subprocess.Popen(
            [*command, str(rank), str(request.param), folder / "store"],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for rank in range(request.param)
    ]
    try:
        return [json.loads(p.communicate(timeout=300)[0].splitlines()[-1]) for p in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("check", on_each_rank.CHECKS)
def test_on_every_rank(check, failures):
    for rank, report in enumerate(failures):
        assert report[check] is None, f"rank {rank}:\n{report[check]}"


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fasterattn.distributed.sequence_parallel_attention(*torch.ones(3, 2, 4, 8))
