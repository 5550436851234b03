"""Reads a hook-free `nn.Sequential` of exactly the stock classes, without running it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lipkern import internals
from lipkern.capture.chain import Chain, Layer, Prefix
from lipkern.capture.subject import Subject
from lipkern.kernels.network import Activation, Function
from lipkern.nn import Cos, Sin

GELUS = {"none": Function.GELU, "tanh": Function.GELU_TANH}
_ACTIVATIONS: dict[type, Callable[[Any], Activation]] = {
    nn.ReLU: lambda _: Activation(Function.RELU),
    nn.LeakyReLU: lambda module: Activation(Function.LEAKY_RELU, alpha=module.negative_slope),
    nn.ELU: lambda module: Activation(Function.ELU, alpha=module.alpha),
    nn.Tanh: lambda _: Activation(Function.TANH),
    nn.Sigmoid: lambda _: Activation(Function.SIGMOID),
    nn.Softplus: lambda module: Activation(Function.SOFTPLUS, 1.0, module.beta, module.threshold),
    nn.GELU: lambda module: Activation(GELUS[module.approximate]),
    nn.SiLU: lambda _: Activation(Function.SILU),
    Sin: lambda module: Activation(Function.SIN, module.s),
    Cos: lambda module: Activation(Function.COS, module.s),
}
_STOCK = {*_ACTIVATIONS, nn.Sequential, nn.Linear, nn.Identity, nn.Dropout, nn.Flatten}


def _steps(module: nn.Module) -> Iterator[Any]:
    if type(module) is not nn.Sequential:
        yield module
        return
    for child in internals.children(module).values():
        yield from _steps(child)


def read_sequential(subject: Subject, shape: tuple[int, ...], argument: str) -> Chain | None:
    """`shape` is that of a batch of one. None means that the model must be recorded instead."""
    for module in subject.modules:
        if type(module) not in _STOCK or internals.has_hooks(module) or "forward" in vars(module):
            return None
    if internals.has_global_hooks():
        return None
    prefix = Prefix(math.prod(shape))
    for step in _steps(subject.model):
        kind = type(step)
        if kind is nn.Linear:
            own = internals.own_parameters(step)
            if len(own) != 2 or "weight" not in own or "bias" not in own:
                return None
            prefix = prefix.linear(shape, Layer(own["weight"], own["bias"]), argument)
            shape = (*shape[:-1], prefix.width)
        elif kind in _ACTIVATIONS:
            activation = _ACTIVATIONS[kind](step)
            if not isinstance(activation.scale, float | int):
                return None
            prefix = prefix.activated(activation, subject)
        elif kind is nn.Flatten and (step.start_dim, step.end_dim) == (1, -1) and len(shape) > 1:
            shape = (1, prefix.width)
        elif not (kind is nn.Identity or (kind is nn.Dropout and not (step.training and step.p))):
            return None
    return Chain(prefix, shape, subject)
