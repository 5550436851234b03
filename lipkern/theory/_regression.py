"""The regression problems of "Step by Step": its targets, its networks, and linear descent in closed form."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lipkern._base import arithmetic
from lipkern._base.data import Array, as_tensor
from lipkern._base.errors import positive_number, whole_number

_ZERO_EIGENVALUE = 1e-12  # relative to the largest


def real_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Array):
        raise TypeError(f"{name} must be a tensor or NumPy array, got {type(value).__name__}")
    if (tensor := as_tensor(value)).is_complex():
        raise TypeError(f"{name} must be real, got {tensor.dtype}")
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())


def checked_widths(name: str, widths: Any) -> list[int]:
    if not isinstance(widths, Iterable) or isinstance(widths, str):
        raise TypeError(f"{name} must list the layers' widths, got {widths!r}")
    if len(sizes := [whole_number(f"each width in {name}", width, 1) for width in widths]) < 2:
        raise ValueError(f"{name} must list at least the input's and the output's width, got {sizes}")
    return sizes


def forrester(x: Array) -> Tensor:
    """Forrester's function on [0, 1], (6x - 2)^2 sin(12x - 4), in the shape of `x`.

    >>> forrester(torch.tensor([[0.0], [1.0]]))
    tensor([[ 3.0272],
            [15.8297]])
    """
    points = real_tensor("x", x)
    return (6 * points - 2) ** 2 * torch.sin(12 * points - 4)


def franke(x: Array) -> Tensor:
    """Franke's function on the unit square, from [..., 2] to [..., 1].

    >>> franke(torch.zeros(1, 2))
    tensor([[0.7664]])
    """
    if (points := real_tensor("x", x)).shape[-1:] != (2,):
        raise ValueError(f"x must have shape [..., 2], got {tuple(points.shape)}")
    a, b = (9 * points).split(1, -1)
    return (
        0.75 * torch.exp(-((a - 2) ** 2 + (b - 2) ** 2) / 4)
        + 0.75 * torch.exp(-((a + 1) ** 2) / 49 - (b + 1) / 10)
        + 0.5 * torch.exp(-((a - 7) ** 2 + (b - 3) ** 2) / 4)
        - 0.2 * torch.exp(-((a - 4) ** 2) - (b - 7) ** 2)
    )


def gaussian_mlp(
    widths: Sequence[int], activation: Callable[[], nn.Module] = nn.Tanh, *, seed: int = 0
) -> nn.Sequential:
    """An MLP from [N, widths[0]] to [N, widths[-1]], with N(0, 1 / fan_in) weights and zero biases.

    >>> len(gaussian_mlp([1, 16, 16, 1], nn.ReLU))
    5
    """
    if isinstance(activation, nn.Module) or not callable(activation):
        raise TypeError(f"activation must make a module when called, as nn.Tanh does, got {activation!r}")
    generator = torch.Generator().manual_seed(whole_number("seed", seed, 0))
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise(checked_widths("widths", widths)):
        linear = nn.Linear(fan_in, fan_out, device="meta")  # leaves the global generator alone
        linear.weight = nn.Parameter(torch.randn(fan_out, fan_in, generator=generator) / fan_in**0.5)
        linear.bias = nn.Parameter(torch.zeros(fan_out))
        layers += [activation(), linear] if layers else [linear]
    return nn.Sequential(*layers)


@dataclasses.dataclass(frozen=True)
class LinearDescent:
    """Float64 `weight` [..., d], `bias` [...] and `lipschitz` [...], where ... is the shape of `epochs`.

    >>> linear_descent(torch.eye(3), torch.ones(3), lr=0.1, epochs=range(5)).weight.shape
    torch.Size([5, 3])
    """

    weight: Tensor
    bias: Tensor
    lipschitz: Tensor


def linear_descent(
    x: Array, y: Array, *, lr: float, epochs: int | Iterable[int], initial: Array | None = None
) -> LinearDescent:
    """Where plain full-batch descent on the mean squared error takes a linear model, in closed form.

    Args:
        x, y: Inputs [N, d], and targets [N] or [N, 1].
        epochs: A number of steps, or several.
        initial: The starting weights followed by the bias, [d + 1]. None is zero.

    >>> x = torch.tensor([[0.0], [1.0], [2.0]])
    >>> round(linear_descent(x, 3 * x + 1, lr=0.1, epochs=10**6).lipschitz.item(), 6)
    3.0
    """
    inputs, lr = real_tensor("x", x).double(), positive_number("lr", lr)
    if inputs.ndim != 2 or not len(inputs):
        raise ValueError(f"x must have shape [N, d] with at least one sample, got {tuple(inputs.shape)}")
    samples, features = inputs.shape
    if (targets := real_tensor("y", y).to(inputs)).shape not in ((samples,), (samples, 1)):
        raise ValueError(f"y must have shape [{samples}] or [{samples}, 1], got {tuple(targets.shape)}")
    start = inputs.new_zeros(features + 1) if initial is None else real_tensor("initial", initial).to(inputs)
    if start.shape != (features + 1,):
        raise ValueError(f"initial must hold {features} weights and a bias, got shape {tuple(start.shape)}")
    for name, tensor in (("x", inputs), ("y", targets), ("initial", start)):
        if not tensor.isfinite().all():
            raise ValueError(f"{name} must be finite, got NaN or infinity")
    counts: Any = epochs.tolist() if isinstance(epochs, Array) else epochs
    steps = inputs.new_tensor(
        [whole_number("epochs", count, 0) for count in counts]
        if isinstance(counts, Iterable)
        else whole_number("epochs", counts, 0)
    )[..., None]

    with arithmetic.plain_values(inputs.device):
        design = torch.cat([inputs, inputs.new_ones(samples, 1)], 1)
        values, vectors = torch.linalg.eigh(design.T @ design)
        pull = vectors.T @ (design.T @ (design @ start - targets.flatten()))
        shrink = 2 * lr * values / samples
        # 1 - (1 - shrink)^steps cancels where shrink is small.
        covered = (-torch.expm1(steps * torch.log1p(-shrink))).where(shrink < 1, 1 - (1 - shrink) ** steps)
        gain = (covered / values).where(values > _ZERO_EIGENVALUE * values[-1], 2 * lr * steps / samples)
        theta = start - (gain * pull) @ vectors.T
    return LinearDescent(theta[..., :-1], theta[..., -1], theta[..., :-1].norm(dim=-1))
