"""The settings of a parameter group, and their stored form."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from lipkern import rates
from lipkern._base.errors import finite_number, optional_callable, positive_number

RateFunction = Callable[[int], float]
_KEYS = ("params", "lr", "rate", "scale")
_FOREIGN = (
    "momentum",
    "weight_decay",
    "betas",
    "nesterov",
    "dampening",
    "maximize",
    "start",
    "target",
    "enforce",
)
_RATES = {
    kind.__name__: kind
    for kind in (rates.Constant, rates.Exponential, rates.Hybrid, rates.Logarithmic, rates.Polynomial)
}


def checked(group: dict[str, Any]) -> dict[str, Any]:
    if foreign := [key for key in _FOREIGN if key in group]:
        raise ValueError(
            f"a parameter group may set {', '.join(_KEYS)}, got {foreign[0]!r}, which has no place in one"
        )
    optional_callable("rate", group["rate"])
    scale = None if group["scale"] is None else positive_number("scale", group["scale"])
    return group | {"lr": positive_number("lr", group["lr"]), "scale": scale}


def rate_at(rate: RateFunction | None, t: int) -> float:
    """The rate function's value, or NaN where there is no cap."""
    if rate is None or t < 1:
        return math.nan
    if (value := finite_number(f"rate({t})", rate(t))) < 0:
        raise ValueError(f"rate must never be negative, got rate({t}) = {value}")
    return value


def stored_rate(rate: RateFunction | None) -> list[Any] | None:
    """Plain data, which a default `torch.load` accepts. A user's own function is only marked."""
    if isinstance(rate, rates.Rate) and _RATES.get(type(rate).__name__) is type(rate):
        return [type(rate).__name__, *dataclasses.astuple(rate)]
    return None if rate is None else ["own"]


def loaded_rate(stored: list[Any] | None, current: RateFunction | None) -> RateFunction | None:
    if stored is None:
        return None
    if stored[0] in _RATES:
        return _RATES[stored[0]](*stored[1:])
    if stored_rate(current) != stored:
        raise ValueError(
            "the state was saved with a rate function of your own; build the optimiser with it again"
        )
    return current
