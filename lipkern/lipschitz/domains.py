"""Sets of inputs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lipkern.data import as_tensor
from lipkern.errors import whole_number

_BLOCK_ELEMENTS = 1 << 20  # points are drawn in fixed blocks, so that no chunk size changes them


def _coordinates(name: str, value: Any) -> Tensor:
    try:
        tensor = as_tensor(value if isinstance(value, Tensor) else np.asarray(value))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or an array of numbers, got {value!r}") from None
    tensor = tensor.to("cpu", torch.float64, copy=True)
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite, got {tensor[~tensor.isfinite()][0].item()}")
    return tensor


def checked_shape(name: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(whole_number(name, size, 1) for size in (shape if isinstance(shape, Sequence) else [shape]))


def first_layer_shape(model: nn.Module, remedy: str) -> tuple[int, ...]:
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    if not isinstance(first, nn.Linear):
        raise ValueError(
            f"the shape of a sample is unknown, as the model does not start with a linear layer. {remedy}"
        )
    return (first.in_features,)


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


class Region:
    """A box as one model sees it: with a shape, on its device, and with ends that its dtype can hold."""

    def __init__(
        self,
        box: Box,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        """`shape`, if it is known, serves a box of scalars."""
        shape = shape if box.shape is None else box.shape
        self.shape = first_layer_shape(model, "Pass Box(low, high, shape).") if shape is None else shape
        low, high = box.low.expand(self.shape), box.high.expand(self.shape)
        inner_low, inner_high = _rounded(low, dtype, up=True), _rounded(high, dtype, up=False)
        if not (inner_low.isfinite().all() and inner_high.isfinite().all()):
            raise ValueError(f"the box must lie within the range of {dtype}, got {box}")
        between = inner_low > inner_high  # no number of this dtype lies in the interval
        self.low, self.high = (
            end.where(~between, low.to(dtype)).to(device) for end in (inner_low, inner_high)
        )
        free = (low < high).flatten()
        self.is_point = not free.any()
        self.free = (
            None if free.all() else free.nonzero()[:, 0].to(device)
        )  # the axes on which the box has width

    def points(self, count: int, seed: int) -> Iterator[Tensor]:
        """Uniform samples, in blocks."""
        device, kind = self.low.device, torch.promote_types(self.low.dtype, torch.float32)
        generator = torch.Generator(device).manual_seed(seed)
        step = max(1, _BLOCK_ELEMENTS // self.low.numel())
        for start in range(0, count, step):
            share = torch.rand(
                min(step, count - start), *self.shape, generator=generator, dtype=kind, device=device
            )
            yield self.nearest((self.low * (1 - share) + self.high * share).to(self.low.dtype))

    def nearest(self, points: Tensor) -> Tensor:
        return points.clamp(self.low, self.high)


def _rounded(values: Tensor, dtype: torch.dtype, *, up: bool) -> Tensor:
    near = values.to(dtype)
    wrong_side = near < values if up else near > values
    return near.where(
        ~wrong_side | near.isinf(), near.nextafter(torch.full_like(near, math.inf if up else -math.inf))
    )
