"""Reads the margin calls' numeric arguments."""

from typing import Any

import numpy as np
from torch import Tensor

from lipkern._base.data import as_tensor


def real_tensor(name: str, value: Any) -> Tensor:
    """A tensor, array, data frame or nested list as a finite floating-point tensor."""
    if not isinstance(value, Tensor):
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be rectangular: {error}") from error
        if value.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}")
    tensor = as_tensor(value)
    if tensor.is_complex():
        raise TypeError(f"{name} must hold real numbers, got dtype {tensor.dtype}")
    if not tensor.is_floating_point():
        tensor = tensor.double()
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite, got NaN or infinity")
    return tensor


def sample_values(name: str, value: Any) -> Tensor:
    """One number for each sample, [N] or a network's [N, 1], as [N] in float64."""
    tensor = real_tensor(name, value)
    if tensor.ndim == 0 or not len(tensor) or tensor.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have shape [N] or [N, 1] with N >= 1, got {list(tensor.shape)}")
    return tensor.reshape(-1).double()


def regression_values(name: str, value: Any) -> Tensor:
    """Values of eta(x) = E[Y | x], for labels -1 and +1."""
    eta = sample_values(name, value)
    if (largest := float(eta.abs().max())) > 1:
        raise ValueError(f"{name} must lie in [-1, 1], as a mean of labels -1 and +1, got size {largest:g}")
    return eta
