"""The norm product of an MLP: an upper bound on its Lipschitz constant in the 2-norm."""

import math

import torch
from torch import Tensor

from lipkern.errors import UnsupportedModel
from lipkern.kernels import spectral
from lipkern.kernels.network import Activation, Function, Network

_SEAMLESS_SOFTPLUS = 20  # torch's default threshold, where the jump to the identity is 2e-9
_SLOPES = {  # rounded outward
    Function.IDENTITY: (1.0, 1.0),
    Function.RELU: (0.0, 1.0),
    Function.TANH: (0.0, 1.0),
    Function.SIGMOID: (0.0, 0.25),
    Function.SOFTPLUS: (0.0, 1.0),
    Function.GELU: (-0.1290, 1.1290),
    Function.GELU_TANH: (-0.1290, 1.1290),
    Function.SILU: (-0.0999, 1.0999),
    Function.SIN: (-1.0, 1.0),
    Function.COS: (-1.0, 1.0),
}


def largest_slope(activation: Activation) -> float:
    function, scale, alpha, threshold = activation
    if function == Function.SOFTPLUS and threshold < _SEAMLESS_SOFTPLUS:
        raise UnsupportedModel(f"softplus jumps at its threshold of {threshold}. Use one of 20 or more.")
    return abs(scale) * max(map(abs, _SLOPES.get(function, (alpha, 1.0))))


def spectral_bounds(matrices: Tensor) -> Tensor:
    """Float64 spectral norms of [..., rows, columns] that are never below the truth.

    The margin covers the rounding of the Gram matrix and of its reduction, both of order size * eps.
    """
    margin = 1e-13 + 4 * matrices.shape[-2] * matrices.shape[-1] * torch.finfo(torch.float64).eps
    return spectral.operator_norms(matrices.detach().double(), 2) * (1 + margin)


def norm_product(network: Network, skipped: frozenset[int] = frozenset()) -> Tensor:
    """The activations' slopes times the norms of the weights, but for the `skipped` layers'."""
    first = network.weights[0]
    slopes = math.prod(map(largest_slope, network.activations))
    product = first.new_full(first.shape[:-2], slopes, dtype=torch.float64)
    for layer, weight in enumerate(network.weights):
        if layer not in skipped:
            product = product * spectral_bounds(weight)
    return product
