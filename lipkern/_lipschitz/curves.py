"""Activations as the upper bounds see them: their values and slopes over intervals, in float64."""

import dataclasses
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lipkern._base.errors import UnsupportedModel

Elementwise = Callable[[Tensor], Tensor]
Range = tuple[Tensor, Tensor]
_SEAMLESS_SOFTPLUS = 20  # torch's default threshold, where the jump to the identity is 2e-9


def _hull(candidates: list[Tensor]) -> Range:
    stacked = torch.stack(candidates)
    return stacked.amin(0), stacked.amax(0)


@dataclasses.dataclass(frozen=True)
class Curve:
    """A continuous function of one variable. Its settings may be tensors, with one entry per neuron."""

    name: str
    value: Elementwise
    slope: Elementwise
    slopes: tuple[float | Tensor, float | Tensor]  # over the whole line, rounded outward
    turns: tuple[float, ...] = ()  # where the value has an extreme
    slope_turns: tuple[float, ...] = ()  # where the slope has an extreme or a jump
    curvature: tuple[float, float] | None = None  # bounds on the second and third derivative, if smooth
    negative_slope: float | Tensor | None = None  # for a function that is u above 0, and this times u below
    period: float | None = None  # of the turns

    @property
    def steepest(self) -> float:
        return max(end.abs().max().item() if isinstance(end, Tensor) else abs(end) for end in self.slopes)

    def _inside(self, points: tuple[float, ...], low: Tensor, high: Tensor) -> list[Tensor]:
        """Each point that the interval holds, or holds a repeat of; an end in place of the others."""
        if self.period is None:
            return [torch.full_like(low, point).clamp(low, high) for point in points]
        # Far from zero no float lies on a repeat, so the point itself stands in for it.
        repeats = (point + self.period * ((low - point) / self.period).ceil() for point in points)
        return [low.where(repeat > high, point) for point, repeat in zip(points, repeats)]

    def value_range(self, low: Tensor, high: Tensor) -> Range:
        return _hull([self.value(u) for u in (low, high, *self._inside(self.turns, low, high))])

    def slope_range(self, low: Tensor, high: Tensor) -> Range:
        points = [low, high, *self._inside(self.slope_turns, low, high)]
        if self.curvature is None:  # a kink has a slope on either side
            points = [u.nextafter(end) for u in points for end in (low, high)]
        return _hull([self.slope(u) for u in points])


def _between(u: Tensor, low: float, high: float) -> Tensor:
    return ((u > low) & (u < high)).to(u.dtype)


def leaky_relu(a: float | Tensor) -> Curve:
    ends = (a.clamp(max=1), a.clamp(min=1)) if isinstance(a, Tensor) else (min(a, 1.0), max(a, 1.0))

    def slope(u: Tensor) -> Tensor:
        return torch.ones_like(u).where(u > 0, a)

    return Curve("ReLU", lambda u: u * slope(u), slope, ends, (0.0,), (0.0,), negative_slope=a)


def elu(alpha: float, scale: float = 1.0, rate: float = 1.0) -> Curve:
    """`scale` times u above 0, and times alpha (e^(rate u) - 1) below."""
    if rate <= 0:
        raise UnsupportedModel("CELU with a negative alpha has no bounded slope. Use a positive one.")
    return Curve(
        "ELU",
        lambda u: scale * u.where(u > 0, alpha * (rate * u).expm1()),
        lambda u: scale * torch.ones_like(u).where(u > 0, alpha * rate * (rate * u).exp()),
        (scale * min(0.0, alpha * rate), scale * max(1.0, alpha * rate)),
        (0.0,),
        (0.0,),
    )


def clamp(low: float, high: float) -> Curve:
    kinks = tuple(end for end in (low, high) if math.isfinite(end))
    return Curve(
        "clamp", lambda u: u.clamp(low, high), lambda u: _between(u, low, high), (0.0, 1.0), (), kinks
    )


def softplus(beta: float = 1.0, threshold: float = 20.0) -> Curve:
    if threshold < _SEAMLESS_SOFTPLUS:
        raise UnsupportedModel(f"softplus jumps at its threshold of {threshold}. Use one of 20 or more.")
    return Curve(
        "softplus",
        lambda u: F.softplus(u, beta, threshold),
        lambda u: (beta * u).sigmoid().where(beta * u <= threshold, 1),
        (0.0, 1.0),
        curvature=(0.25 * abs(beta), 0.0963 * beta**2),
    )


def _sigmoid_slope(u: Tensor) -> Tensor:
    return u.sigmoid() * (-u).sigmoid()


def _gelu(form: str, turn: float, slope_turn: float) -> Curve:
    def slope(u: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward(torch.ones_like(u), u.clamp(-1e3, 1e3), approximate=form)

    turns = (turn,), (-slope_turn, slope_turn)
    return Curve(
        "GELU", lambda u: F.gelu(u, approximate=form), slope, (-0.1290, 1.1290), *turns, (0.798, 0.779)
    )


def _mish_slope(u: Tensor) -> Tensor:
    gate = F.softplus(u, threshold=40).tanh()
    return gate + u * (1 - gate * gate) * u.sigmoid()


RELU = leaky_relu(0.0)
ABS = leaky_relu(-1.0)
SELU = elu(1.6732632423543772, 1.0507009873554805)
TANH = Curve("tanh", torch.tanh, lambda u: 4 * _sigmoid_slope(2 * u), (0.0, 1.0), (), (0.0,), (0.7699, 2.0))
SIGMOID = Curve("sigmoid", torch.sigmoid, _sigmoid_slope, (0.0, 0.25), (), (0.0,), (0.0963, 0.125))
GELUS = {
    "none": _gelu("none", -0.751791524693564, math.sqrt(2)),
    "tanh": _gelu("tanh", -0.752461422071016, 1.41850400879083),
}
SILU = Curve(
    "SiLU", F.silu, lambda u: u.sigmoid() + u * _sigmoid_slope(u), (-0.0999, 1.0999),
    (-1.27846454276107,), (-2.39935728051547, 2.39935728051547), (0.5, 0.309),
)  # fmt: skip
MISH = Curve(
    "Mish",
    F.mish,
    _mish_slope,
    (-0.1126, 1.0885),
    (-1.1924312145155,),
    (-2.25637639636079, 1.49057117948543),
    (0.645, 0.589),
)
HARDSWISH = Curve(
    "Hardswish",
    F.hardswish,
    lambda u: (u >= 3) + _between(u, -3, 3) * (u / 3 + 0.5),
    (-0.5, 1.5),
    (-1.5,),
    (-3.0, 3.0),
)
HARDSIGMOID = Curve(
    "Hardsigmoid", F.hardsigmoid, lambda u: _between(u, -3, 3) / 6, (0.0, 1 / 6), (), (-3.0, 3.0)
)
_PEAKS, _ZEROS = (math.pi / 2, -math.pi / 2), (0.0, math.pi)
SIN = Curve("sine", torch.sin, torch.cos, (-1.0, 1.0), _PEAKS, _ZEROS, (1.0, 1.0), period=2 * math.pi)
COS = Curve(
    "cosine", torch.cos, lambda u: -u.sin(), (-1.0, 1.0), _ZEROS, _PEAKS, (1.0, 1.0), period=2 * math.pi
)
