"""The checks that the functions of "Periodic NTK" share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lipkern._base.data import Array, as_tensor
from lipkern._base.errors import UnsupportedModel, one_of, positive_number, whole_number

Std = str | float | Sequence[float]


def listed(name: str, value: Any, what: str) -> list[Any]:
    value = value.tolist() if isinstance(value, Array) else value
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a sequence of {what}, got {value!r}")
    return list(value)


def checked_widths(widths: Any) -> list[int]:
    sizes = [whole_number("each of widths", width, 1) for width in listed("widths", widths, "integers")]
    if len(sizes) < 2:
        raise ValueError(f"widths must hold the input's width and at least one layer's, got {sizes}")
    return sizes


def layer_stds(std: Any, widths: list[int]) -> list[float]:
    """beta_1 to beta_L."""
    layers = len(widths) - 1
    if isinstance(std, str):
        one_of("std", std, ["he"])
        return [math.sqrt(2 / width) for width in widths[:-1]]
    if not isinstance(std, Sequence) and not getattr(std, "ndim", 0):
        return [positive_number("std", std)] * layers
    if len(std) != layers:
        raise ValueError(f"std must have an entry for each of the {layers} layers, got {len(std)}")
    return [positive_number("each of std", value) for value in std]


def hidden_layer(layer: Any, layers: int) -> int:
    """One of 1 to L - 1, by default the last."""
    if layers < 2:
        raise ValueError("the network must have a hidden layer, got none")
    if (k := layers - 1 if layer is None else whole_number("layer", layer, 1)) >= layers:
        raise ValueError(f"layer must be a hidden layer, 1 to {layers - 1}, got {k}")
    return k


def finite_values(name: str, array: Any) -> Tensor:
    """A float64 copy."""
    if not isinstance(array, Array):
        raise TypeError(f"{name} must be a tensor or NumPy array, got {type(array).__name__}")
    if (not isinstance(array, Tensor) and array.dtype.kind not in "biuf") or as_tensor(array).is_complex():
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    if not (values := as_tensor(array).to(torch.float64, copy=True)).isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or infinity")
    return values


def finite_rows(name: str, array: Any, width: int | None = None) -> Tensor:
    rows = finite_values(name, array)
    if rows.ndim != 2 or not rows.numel() or width not in (None, rows.shape[1]):
        raise ValueError(f"{name} must have shape [N, {width or 'n'}] with N >= 1, got {list(rows.shape)}")
    return rows


def labels_like(y: Any, outputs: Tensor) -> Tensor:
    """`y` in the shape of `outputs` [N, O]."""
    labels = finite_values("y", y)
    if labels.shape[:1] != outputs.shape[:1] or labels.numel() != outputs.numel():
        raise ValueError(f"y must have the outputs' shape {list(outputs.shape)}, got {list(labels.shape)}")
    return labels.reshape(outputs.shape).to(outputs.device)


def sequential_modules(model: Any) -> list[nn.Module]:
    """The modules in the order that they run, with nested sequences opened."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not _is_sequence(model):
        raise UnsupportedModel(
            f"model must be an nn.Sequential, got {type(model).__name__}. List its layers in one."
        )
    return [
        inner
        for module in model  # type: ignore[attr-defined]
        for inner in (sequential_modules(module) if _is_sequence(module) else [module])
    ]


def _is_sequence(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def linear_layer(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    # On the meta device the constructor draws no random numbers.
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
