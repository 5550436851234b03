import json

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from lipkern.experiments._experiment import Run
from lipkern.experiments._periodic_ntk import EXPERIMENTS

EIGENVALUES = {"inputs": 100, "last_width": 100, "samples": [10, 20, 40], "repeats": 3}
LIPSCHITZ = {"widths": [64, 256, 1024], "samples": 10, "repeats": 3}


def measured(experiment, changes, seed=0):
    settings = experiment.settings | experiment.quick | changes
    numbers = experiment.measure(Run(experiment.name, settings, torch.device("cpu"), seed, progress=False))
    return settings, json.loads(json.dumps(numbers, allow_nan=False))


def drawn(experiment, settings, numbers):
    """The first line of each panel."""
    figure = Figure(layout="constrained")
    experiment.draw(figure, settings, numbers)
    figure.draw_without_rendering()
    return [axes.lines[0].get_ydata() for axes in figure.axes]


@pytest.mark.parametrize("experiment", EXPERIMENTS[:2], ids=lambda experiment: experiment.name)
def test_the_eigenvalue_is_bracketed_and_grows_slower_than_claimed(experiment):
    settings, numbers = measured(experiment, EIGENVALUES)
    for start in ("he", "fixed"):
        for found in numbers[start].values():
            lower, smallest, upper = (np.array(found[field]) for field in ("lower", "smallest", "upper"))
            assert smallest.shape == (3, 3) and ((lower > 0) & (lower < smallest) & (smallest < upper)).all()
        assert np.min(numbers[start]["cos"]["smallest"]) > np.max(numbers["he"]["relu"]["smallest"])
    assert numbers["he"]["cos"]["slope"] < 0.4 and 0.7 < numbers["fixed"]["cos"]["slope"] < 1.25
    np.testing.assert_allclose(
        drawn(experiment, settings, numbers)[1], np.mean(numbers["fixed"]["cos"]["smallest"], 0)
    )


@pytest.mark.parametrize("experiment", EXPERIMENTS[2:], ids=lambda experiment: experiment.name)
def test_the_lipschitz_constant_grows_near_the_root_of_the_width(experiment):
    settings, numbers = measured(experiment, LIPSCHITZ)
    assert all(0.3 < numbers[activation]["slope"] < 0.6 for activation in ("cos", "relu"))
    assert (np.array(numbers["cos"]["lipschitz"]) > 50 * np.array(numbers["assumed"])).all()
    np.testing.assert_allclose(
        drawn(experiment, settings, numbers)[1], np.mean(numbers["relu"]["lipschitz"], 0)
    )


@pytest.mark.parametrize("experiment", EXPERIMENTS[1:3], ids=lambda experiment: experiment.name)
def test_the_seed_sets_the_numbers(experiment):
    small = {"inputs": 8, "repeats": 1} | (
        {"samples": [2, 4]} if "last_width" in experiment.settings else {"samples": 2, "widths": [4, 8]}
    )
    one, same, other = (measured(experiment, small, seed)[1] for seed in (1, 1, 2))
    assert one == same != other
