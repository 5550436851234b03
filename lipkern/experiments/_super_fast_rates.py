"""How fast the excess risk falls under low noise and under a hard margin. The paper has no experiments."""

from typing import Any

import numpy as np
import torch

from lipkern import margin
from lipkern.experiments._experiment import Experiment, Numbers, Run, Settings, plot_spread

_FEATURES = 2
_SEED_LIMIT = 2**31


def _measure(run: Run) -> Numbers:
    settings, repeats = run.settings, run.settings["repeats"]
    seeds = np.random.default_rng(run.seed)
    margins = {"low noise": None, "hard margin": settings["margin"]}

    def sample(condition: str, n: int) -> list[torch.Tensor]:
        seed = int(seeds.integers(_SEED_LIMIT))
        data = margin.teacher_data(margin.tent_teacher, n, _FEATURES, margin=margins[condition], seed=seed)
        return [tensor.to(run.device) for tensor in data]

    tests = {condition: sample(condition, settings["test_inputs"]) for condition in margins}
    excess: dict[str, list[list[float]]] = {condition: [] for condition in margins}
    for condition, n in run.over([(condition, n) for condition in margins for n in settings["sizes"]]):
        x, y, _ = sample(condition, repeats * n)
        networks = margin.fit_clipped_networks(
            x.reshape(repeats, n, _FEATURES),
            y.reshape(repeats, n),
            settings["hidden"],
            steps=settings["steps"],
            lr=settings["lr"],
            seed=int(seeds.integers(_SEED_LIMIT)),
        )
        inputs, _, eta = tests[condition]
        with torch.no_grad():
            excess[condition].append([margin.excess_risk(network(inputs), eta) for network in networks])

    numbers = {}
    for condition, (_, _, eta) in tests.items():
        risks, profile = np.array(excess[condition]).T, margin.margin_profile(eta)
        numbers[condition] = {
            "excess_risk": risks.tolist(),  # [repeats, sizes]
            "slope": _slope(np.array(settings["sizes"]), risks.mean(0)),
            "bayes_risk": margin.bayes_risk(eta),
            "thresholds": profile.thresholds.tolist(),
            "mass": profile.mass.tolist(),
        }
    return numbers


def _slope(sizes: np.ndarray, means: np.ndarray) -> float | None:
    """On logarithmic axes, over the sizes at which some fit erred."""
    erred = means > 0
    return float(np.polyfit(np.log(sizes[erred]), np.log(means[erred]), 1)[0]) if erred.sum() > 1 else None


def _draw(figure: Any, settings: Settings, numbers: Numbers) -> None:
    figure.set_size_inches(12, 4.2)
    profile, rates, perfect = figure.subplots(1, 3, width_ratios=[2, 3, 2])
    sizes = np.array(settings["sizes"])
    profile.set(title="The teacher's margin", xlabel="t", ylabel=r"Pr($|\eta| \leq t$)")
    rates.set(title=f"Mean and deviation of {settings['repeats']} fits", ylabel="excess risk", yscale="log")
    perfect.set(title="Fits with no measured excess", ylabel="share of fits", ylim=(-0.03, 1.03))
    for axes in (rates, perfect):
        axes.set(xscale="log", xlabel="training samples n")
        axes.set_xticks(sizes, map(str, sizes))
        axes.set_xticks([], minor=True)

    means = []
    for condition, measured in numbers.items():
        risks, slope = np.array(measured["excess_risk"]), measured["slope"]
        means.append(risks.mean(0))
        profile.plot(measured["thresholds"], measured["mass"])
        label = condition if slope is None else f"{condition}, slope {slope:.2f}"
        plot_spread(rates, sizes, risks, label, marker="o")
        perfect.plot(sizes, (risks == 0).mean(0), marker="o")
    rates.plot(sizes, means[0][0] * sizes[0] / sizes, "k:", label="1 / n")
    # Perfect fits take the band to zero, so the means set the lower limit.
    rates.set_ylim(bottom=min((mean for mean in np.ravel(means) if mean > 0), default=1e-6) / 3)
    figure.legend(loc="outside lower center", ncols=3)


EXPERIMENTS: list[Experiment] = [
    Experiment(
        name="margin-rates",
        title="Super-fast Rates: excess risk under low noise and a hard margin",
        settings={
            "sizes": [32, 64, 128, 256, 512, 1024, 2048],
            "repeats": 40,
            "margin": 0.3,
            "hidden": [8],
            "steps": 600,
            "lr": 0.03,
            "test_inputs": 50_000,
        },
        quick={"sizes": [32, 128, 512, 1024], "repeats": 12, "steps": 300, "test_inputs": 10_000},
        measure=_measure,
        draw=_draw,
    )
]
