"""What an experiment is."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from lipkern._base.progress import shown

Item = TypeVar("Item")
Settings = dict[str, Any]  # plain JSON data, as are an experiment's numbers
Numbers = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """One run of an experiment. Torch's global generators are seeded for it, and restored afterwards."""

    name: str
    settings: Settings
    device: torch.device
    seed: int
    progress: bool = True

    def over(self, items: Sequence[Item]) -> Iterable[Item]:
        """The items, with a progress bar."""
        return shown(items, self.name, self.progress)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """`quick` replaces some of the `settings`. `draw` takes a matplotlib figure, settings and numbers."""

    name: str
    title: str
    settings: Settings
    quick: Settings
    measure: Callable[[Run], Numbers]
    draw: Callable[[Any, Settings, Numbers], None]


def plot_spread(axes: Any, x: Any, repeats: Any, label: str | None = None, **style: Any) -> Any:
    """Draws the mean of `repeats` [repeats, len(x)] with a band of one standard deviation."""
    values = np.asarray(repeats, dtype=float)
    mean, spread = values.mean(0), values.std(0)
    (line,) = axes.plot(x, mean, label=label, **style)
    # A band that reaches zero would flood a logarithmic axis.
    low = np.maximum(mean - spread, values.min(0)) if axes.get_yscale() == "log" else mean - spread
    axes.fill_between(x, low, mean + spread, color=line.get_color(), alpha=0.15, linewidth=0)
    return line
