"""The rate functions of "Step by Step": ``rate(t)`` is the paper's g, and ``rate.integral(t)`` its G.

The paper's factor lam is 1 here; `LipschitzGD`'s `scale` takes its place. `t` is a number, an array or
a tensor, and training starts the clock at 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lipkern._base.errors import non_negative_number, positive_number
from lipkern._base.values import real_tensor

__all__ = ["Constant", "Exponential", "Hybrid", "Logarithmic", "Polynomial", "Rate"]


@dataclasses.dataclass(frozen=True)
class Rate:
    """What the five rate functions share.

    >>> Exponential(0.5)(0), Exponential(0.5).integral(float("inf"))
    (0.5, 1.0)
    """

    def __call__(self, t: Any) -> Any:
        return _evaluate(self._g, t)

    def integral(self, t: Any) -> Any:
        """The paper's G, whose derivative is this rate."""
        return _evaluate(self._integral, t)

    def _g(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def _integral(self, t: Tensor) -> Tensor:
        raise NotImplementedError


def _evaluate(function: Callable[[Tensor], Tensor], t: Any) -> Any:
    checked = real_tensor("t", t)
    time = (t if isinstance(t, Tensor) else checked).double()  # a tensor keeps its graph
    if not (time >= 0).all():
        raise ValueError(f"t must be at least 0, got {time.min().item()}")
    value = function(time)
    return value if isinstance(t, Tensor) else value.numpy() if value.ndim else value.item()


@dataclasses.dataclass(frozen=True)
class Constant(Rate):
    """g = 1 and G = t. The cap still applies, so this is not plain descent.

    >>> Constant()(7)
    1.0
    """

    def _g(self, t: Tensor) -> Tensor:
        return torch.ones_like(t)

    def _integral(self, t: Tensor) -> Tensor:
        return t.clone()


@dataclasses.dataclass(frozen=True)
class _Decaying(Rate):
    r: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "r", positive_number("the rate r", self.r))


class Exponential(_Decaying):
    """g = r e^(-r t) and G = 1 - e^(-r t), which is bounded.

    >>> round(Exponential(0.03)(1), 4)
    0.0291
    """

    def _g(self, t: Tensor) -> Tensor:
        return self.r * torch.exp(-self.r * t)

    def _integral(self, t: Tensor) -> Tensor:
        return -torch.expm1(-self.r * t)


class Polynomial(_Decaying):
    """g = t^-r and G = 1 + (t^(1-r) - 1) / (1 - r), or 1 + ln t at r = 1. G is bounded only for r > 1.

    >>> Polynomial(2)(2), Polynomial(2).integral(2)
    (0.25, 1.5)
    """

    def _g(self, t: Tensor) -> Tensor:
        return t**-self.r

    def _integral(self, t: Tensor) -> Tensor:
        return 1 + (t.log() if self.r == 1 else torch.expm1((1 - self.r) * t.log()) / (1 - self.r))


class Logarithmic(_Decaying):
    """g = r / (1 + r t) and G = ln(1 + r t), which is unbounded.

    >>> Logarithmic(1)(3)
    0.25
    """

    def _g(self, t: Tensor) -> Tensor:
        return self.r / (1 + self.r * t)

    def _integral(self, t: Tensor) -> Tensor:
        return torch.log1p(self.r * t)


@dataclasses.dataclass(frozen=True)
class Hybrid(_Decaying):
    """g = 1 until `tau` and e^(-r (t - tau)) after it; G = 1 + the integral of g from 0.

    >>> Hybrid(0.1, tau=5).integral(1)
    2.0
    """

    tau: float

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tau", non_negative_number("tau", self.tau))

    def _g(self, t: Tensor) -> Tensor:
        return torch.exp(-self.r * (t - self.tau).clamp(min=0))

    def _integral(self, t: Tensor) -> Tensor:
        return 1 + t.clamp(max=self.tau) - torch.expm1(-self.r * (t - self.tau).clamp(min=0)) / self.r
