"""lipkern's own error, and the checks that plain arguments share."""

import math
import numbers
from collections.abc import Collection
from typing import Any


class UnsupportedModel(ValueError):
    """The model holds a layer or operation that the call cannot treat exactly.

    The message names it, and the remedy.
    """


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def finite_number(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not hasattr(value, "__float__")
        or math.prod(getattr(value, "shape", ())) != 1
    ):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(number := float(value)):
        raise ValueError(f"{name} must be finite, got {number}")
    return number


def positive_number(name: str, value: Any) -> float:
    if (number := finite_number(name, value)) <= 0:
        raise ValueError(f"{name} must be positive, got {number}")
    return number


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not isinstance(value, str | numbers.Real) or isinstance(value, bool) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def optional_callable(name: str, value: Any) -> None:
    if isinstance(value, type):
        raise TypeError(f"{name} must be a function or an instance, got the class {value.__name__}")
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be callable or None, got {type(value).__name__}")
