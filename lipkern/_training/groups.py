"""The settings of a parameter group."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lipkern._base.errors import finite_number, listed, optional_callable, positive_number

RateFunction = Callable[[int], float]
_KEYS = ("params", "lr", "rate", "scale")
_OF_OTHER_OPTIMISERS = ("momentum", "weight_decay", "betas", "nesterov", "dampening", "maximize")
_FOREIGN = (*_OF_OTHER_OPTIMISERS, "start", "target", "enforce")


def listed_groups(param_groups: Any) -> list[dict[str, Any]]:
    """Copies, in which "params" is a list."""
    given = listed("param_groups", param_groups, "dicts")
    if not given or not all(isinstance(group, dict) and "params" in group for group in given):
        raise TypeError('param_groups must be one or more dicts that each have "params"')
    held = ([p] if isinstance(p := group["params"], Tensor) else p for group in given)
    return [
        group | {"params": listed('"params"', own, "parameters", 10**6)} for group, own in zip(given, held)
    ]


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
