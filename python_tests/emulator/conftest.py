import itertools

import pytest
import torch

from python_tests.emulator import driver
from python_tests.emulator.networks import random_problem


@pytest.fixture(params=[*itertools.product(["own rows", "shared rows"], [2, 7])], ids=str)
def three_runs(request):
    """A network, x and y, on a card with fewer multiprocessors than runs, or with more."""
    rows, multiprocessors = request.param
    network, x = random_problem((3, 20, 20, 2), 35, runs=3)
    y = torch.randn(3, 35, 2)
    with driver.card(multiprocessors=multiprocessors):
        yield (network, x[:1], y[:1]) if rows == "shared rows" else (network, x, y)
