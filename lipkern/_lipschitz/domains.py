"""Sets of inputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lipkern._base import arithmetic, memory
from lipkern._base.errors import listed, non_negative_number, one_of, whole_number
from lipkern._base.values import finite_tensor
from lipkern._capture.subject import Subject

_MOST_AXES, _SAMPLE_COPIES = 16, 8
_BLOCK_ELEMENTS = 1 << 20  # points are drawn in fixed blocks, so that no chunk size changes them


def _coordinates(name: str, value: Any) -> Tensor:
    return finite_tensor(name, value).to("cpu", torch.float64, copy=True)


def checked_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    listing = listed(name, shape, "sizes", _MOST_AXES) if isinstance(shape, Sequence) else [shape]
    sizes = tuple(whole_number(name, size, 1) for size in listing)
    held, remedy = (_SAMPLE_COPIES, *sizes), f"Pass a smaller {name}."
    memory.require_room("work on a sample", held, torch.float64, torch.device("cpu"), remedy)
    return sizes


def first_layer_shape(model: nn.Module, remedy: str) -> tuple[int, ...]:
    with arithmetic.LOCK:
        first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    if not isinstance(first, nn.Linear):
        raise ValueError(
            f"the shape of a sample is unknown, as the model does not start with a linear layer. {remedy}"
        )
    return (first.in_features,)


def sample_shape(model: nn.Module, input_shape: int | Sequence[int] | None) -> tuple[int, ...]:
    if input_shape is None:
        return first_layer_shape(model, "Pass input_shape.")
    return checked_shape("input_shape", input_shape)


class Box:
    """The inputs with ``low <= x <= high`` in every coordinate.

    `low`, `high` and `shape` describe one sample, with no batch axis, and broadcast together. Scalars
    without `shape` take that of the model's first linear layer.

    >>> Box(0, [1, 2])
    Box(low=[0.0, 0.0], high=[1.0, 2.0])
    """

    def __init__(self, low: Any, high: Any, shape: int | Sequence[int] | None = None) -> None:
        ends = _coordinates("low", low), _coordinates("high", high)
        given = None if shape is None else checked_shape("shape", shape)
        try:
            common = given if given is not None else np.broadcast_shapes(ends[0].shape, ends[1].shape)
            self.low, self.high = (end.expand(common) for end in ends)
        except (RuntimeError, ValueError):
            raise ValueError(
                f"low and high must broadcast to {given or 'one shape'}, "
                f"got shapes {tuple(ends[0].shape)} and {tuple(ends[1].shape)}"
            ) from None
        self.shape = tuple(common) if common or given is not None else None
        if not self.low.numel():
            raise ValueError(f"the box must have at least one coordinate, got shape {self.shape}")
        if (crossed := self.low > self.high).any():
            raise ValueError(
                f"low must not exceed high, got low = {self.low[crossed][0].item()} "
                f"> high = {self.high[crossed][0].item()}"
            )

    def __repr__(self) -> str:
        if self.low.numel() > 8:
            return f"Box(low>={self.low.min().item()}, high<={self.high.max().item()}, shape={self.shape})"
        return f"Box(low={self.low.tolist()}, high={self.high.tolist()})"


class Ball:
    """The inputs within `radius` of `center`, one sample with no batch axis, in the p-norm.

    A scalar `center` takes the shape of the model's first linear layer.

    >>> Ball([0, 1], 0.5)
    Ball(center=[0.0, 1.0], radius=0.5, p=2)
    """

    def __init__(self, center: Any, radius: float, p: float = 2) -> None:
        one_of("p", p, (1, 2, math.inf))
        self.center, self.p = _coordinates("center", center), p
        self.radius = non_negative_number("radius", radius)
        if not self.center.numel():
            raise ValueError(
                f"center must have at least one coordinate, got shape {tuple(self.center.shape)}"
            )

    def __repr__(self) -> str:
        center = self.center.tolist() if self.center.numel() <= 8 else f"<shape {tuple(self.center.shape)}>"
        return f"Ball(center={center}, radius={self.radius}, p={self.p})"


class Region:
    """A box as one model sees it: with a shape, on its device, and with ends that its dtype can hold."""

    def __init__(self, box: Box, subject: Subject, shape: tuple[int, ...] | None) -> None:
        """`shape`, if it is known, serves a box of scalars."""
        shape, device, dtype = shape if box.shape is None else box.shape, subject.device, subject.dtype
        self.shape = first_layer_shape(subject.model, "Give the domain a shape.") if shape is None else shape
        low, high = box.low.expand(self.shape), box.high.expand(self.shape)
        self.ends = low.flatten(), high.flatten()  # exact, on the CPU
        inner_low, inner_high = _rounded(low, dtype, up=True), _rounded(high, dtype, up=False)
        if not (inner_low.isfinite().all() and inner_high.isfinite().all()):
            raise ValueError(f"the domain must lie within the range of {dtype}, got {box}")
        between = inner_low > inner_high  # no number of this dtype lies in the interval
        self.low, self.high = (
            end.where(~between, low.to(dtype)).to(device) for end in (inner_low, inner_high)
        )
        (free,) = (low < high).flatten().nonzero(as_tuple=True)
        self.width, self.is_point = len(free), not len(free)
        self.free = None if len(free) == low.numel() else free.to(device)  # the axes on which it has width

    def points(self, count: int, seed: int) -> Iterator[Tensor]:
        """Uniform samples, in blocks."""
        generator = torch.Generator(self.low.device).manual_seed(seed)
        step = max(1, _BLOCK_ELEMENTS // self.low.numel())
        for start in range(0, count, step):
            yield self.nearest(self._drawn(min(step, count - start), generator))

    def _drawn(self, count: int, generator: torch.Generator) -> Tensor:
        kind = torch.promote_types(self.low.dtype, torch.float32)
        share = torch.rand(count, *self.shape, generator=generator, dtype=kind, device=self.low.device)
        return self.low * (1 - share) + self.high * share

    def nearest(self, points: Tensor) -> Tensor:
        """Points of the region near these [N, ...], in the model's dtype."""
        return points.to(self.low).clamp(self.low, self.high)

    def stride(self, gradients: Tensor) -> Tensor:
        """For flat gradients, moves uphill that are as long as the region is wide."""
        return gradients.sign() * (self.ends[1] - self.ends[0]).to(gradients)


class _Round(Region):
    """A ball for p = 1 or 2, whose `ends` are those of its bounding box."""

    def __init__(self, ball: Ball, box: Box, subject: Subject, shape: tuple[int, ...] | None) -> None:
        super().__init__(box, subject, shape)
        self.p, self.center = ball.p, ball.center.expand(self.shape).flatten().to(subject.device)
        # Rounding to the model's dtype must not carry a point outside.
        rounding = torch.finfo(subject.dtype).eps * (self.center.norm(self.p).item() + ball.radius)
        self.radius = max(0.0, ball.radius - rounding)

    def _drawn(self, count: int, generator: torch.Generator) -> Tensor:
        # Dropping coordinates of a uniform point on a larger sphere leaves a uniform point in the ball.
        sphere = self.center.new_empty(count, len(self.center) + int(self.p)).normal_(generator=generator)
        if self.p == 1:
            sphere = sphere.sign() * torch.empty_like(sphere).exponential_(generator=generator)
        return self.center + self.radius * F.normalize(sphere, self.p)[:, : len(self.center)]

    def nearest(self, points: Tensor) -> Tensor:
        offsets = points.reshape(len(points), -1).to(self.center) - self.center
        offsets = offsets * (self.radius / offsets.norm(self.p, 1, True)).nan_to_num(1).clamp(max=1)
        return super().nearest((self.center + offsets).view(-1, *self.shape))

    def stride(self, gradients: Tensor) -> Tensor:
        return 2 * self.radius * F.normalize(gradients, self.p, eps=torch.finfo(gradients.dtype).tiny)


def region_of(domain: Any, subject: Subject, shape: tuple[int, ...] | None = None) -> Region | None:
    """None unless the domain is a `Box` or a `Ball`."""
    if not isinstance(domain, Ball):
        return Region(domain, subject, shape) if isinstance(domain, Box) else None
    box = Box(domain.center - domain.radius, domain.center + domain.radius)
    return Region(box, subject, shape) if domain.p == math.inf else _Round(domain, box, subject, shape)


def _rounded(values: Tensor, dtype: torch.dtype, *, up: bool) -> Tensor:
    near = values.to(dtype)
    wrong_side = near < values if up else near > values
    return near.where(
        ~wrong_side | near.isinf(), near.nextafter(torch.full_like(near, math.inf if up else -math.inf))
    )
