import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lipkern


def test_two_processes_equal_one(tmp_path):
    command = [sys.executable, "-m", "python_tests.ranks", (tmp_path / "meeting").as_uri()]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    ranks = [
        subprocess.Popen([*command, rank], cwd=Path(__file__).parents[1], env=environment) for rank in "01"
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_a_group_must_be_one():
    with pytest.raises(TypeError, match="group must be"):
        lipkern.empirical_ntk(torch.nn.Linear(1, 1), torch.ones(1, 1), group=2)
