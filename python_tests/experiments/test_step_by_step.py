import copy
import json

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import lipkern
from lipkern.experiments import _step_by_step as step_by_step
from lipkern.experiments._experiment import Run
from lipkern.experiments._step_by_step import EXPERIMENTS

TINY = {"epochs": 23, "start": 10, "tau": 3, "track_every": 4, "repeats": 2, "gradient_samples": 50}


def measured(experiment, seed=0, **changes):
    settings = experiment.settings | TINY | changes
    if swept := settings["swept"]:
        settings[swept] = settings[swept][:2]
    return settings, experiment.measure(Run(experiment.name, settings, torch.device("cpu"), seed, False))


@pytest.mark.parametrize("experiment", EXPERIMENTS, ids=lambda experiment: experiment.name)
def test_bounds_are_ordered_and_drawn(experiment):
    settings, numbers = measured(experiment)
    assert json.loads(json.dumps(numbers, allow_nan=False)) == numbers
    assert numbers["epochs"] == [4, 8, 10, 14, 18, 22, 23]
    for case in numbers["cases"]:
        for name, curves in case.items():
            lower, upper, certificate = (np.array(curves[key]) for key in ("lower", "upper", "certificate"))
            assert lower.shape == (2, 7)
            assert (lower > 0).all() and (lower <= upper).all() and (upper <= certificate).all()
            assert (upper < certificate)[:, 3:].all() == (name != "plain")
    finals = [loss for case in numbers["cases"] for curves in case.values() for loss in curves["test_huber"]]
    assert len(set(finals)) == len(finals) == (8 if settings["swept"] else 10)

    figure = Figure(layout="constrained")
    experiment.draw(figure, settings, numbers)
    drawn = figure.axes[-3].lines[-1].get_ydata()
    assert drawn == pytest.approx(np.mean(numbers["cases"][-1][settings["rates"][-1]]["lower"], 0))


def test_sharing_the_plain_start_equals_one_run_with_a_late_start(monkeypatch):
    calls = []

    def recording(models, x, y, **options):
        calls.append(([copy.deepcopy(model) for model in models], x, y))
        return lipkern.fit(models, x, y, **options)

    monkeypatch.setattr(step_by_step, "fit", recording)
    _, numbers = measured(EXPERIMENTS[2], samples=50)
    history = lipkern.fit(*calls[0], epochs=23, lr=0.01, rate=lipkern.rates.Exponential(0.03), start=10)
    columns, curves = np.array(numbers["epochs"]) - 1, numbers["cases"][0]["exponential"]
    np.testing.assert_allclose(curves["loss"], history.loss[:, columns], rtol=1e-6)
    np.testing.assert_allclose(curves["certificate"], history.certificate[:, columns], rtol=1e-6)


def test_the_seed_decides_the_numbers():
    first, again, other = (measured(EXPERIMENTS[2], seed, samples=50)[1] for seed in (0, 0, 1))
    assert first == again != other
