"""Random MLPs, and the one comparison with float64 that the tests share."""

import contextlib
import copy
import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import lipkern
from lipkern._base.data import map_arrays

ACTIVATIONS = {
    "none": nn.Identity,
    "relu": nn.ReLU,
    "leaky": functools.partial(nn.LeakyReLU, 0.2),
    "elu": functools.partial(nn.ELU, 0.7),
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "sharp softplus": functools.partial(nn.Softplus, 3.0, 4.0),
    "gelu": nn.GELU,
    "gelu tanh": functools.partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
    "sin": functools.partial(lipkern.nn.Sin, 2.5),
    "cos": functools.partial(lipkern.nn.Cos, 0.5),
}


def mlp(*widths, activation=nn.Tanh, dtype=torch.float32):
    layers = [layer for i, o in itertools.pairwise(widths) for layer in (nn.Linear(i, o), activation())]
    return nn.Sequential(*layers[:-1]).to(dtype)


class Case(NamedTuple):
    widths: list
    activations: list
    biases: list
    frozen: list
    samples: int
    seed: int

    def build(self, target, dtype):
        """The model and its inputs. It also asserts the back end that they will run on."""
        torch.manual_seed(self.seed)
        layers = []
        for (i, o), name, bias in zip(itertools.pairwise(self.widths), self.activations, self.biases):
            layers += [nn.Linear(i, o, bias), ACTIVATIONS[name]()]
            nn.init.normal_(layers[-2].weight, std=i**-0.5)
        model = nn.Sequential(*layers).to(target.device, dtype)
        for parameter, frozen in zip(model.parameters(), self.frozen):
            parameter.requires_grad_(not frozen)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            model.requires_grad_()
        x = torch.randn(self.samples, self.widths[0]).to(target.device, dtype)
        assert_backend(model, x, target)
        return model, x


@st.composite
def cases(draw, samples=70, outputs=4):
    depth = draw(st.integers(1, 4))
    width = st.integers(1, 20) | st.integers(1, 70)

    def each(strategy, count=depth):
        return draw(st.lists(strategy, min_size=count, max_size=count))

    return Case(
        [*each(width), draw(st.integers(1, outputs))],
        each(st.sampled_from(list(ACTIVATIONS))),
        each(st.booleans()),
        each(st.sampled_from([False, False, True]), 2 * depth),
        draw(st.integers(1, samples)),
        draw(st.integers(0, 2**16)),
    )


def _labels(samples, outputs):
    return torch.randint(outputs, (samples,))


# name: (loss, maker of targets from the numbers of samples and outputs)
LOSSES = {
    "none": (None, lambda *_: None),
    "mse": (F.mse_loss, torch.randn),
    "summed mse": (nn.MSELoss(reduction="sum"), torch.randn),
    "labels": (F.cross_entropy, _labels),
    "probabilities": (nn.CrossEntropyLoss(), torch.rand),
    "binary": (F.binary_cross_entropy_with_logits, torch.rand),
    "summed binary": (nn.BCEWithLogitsLoss(reduction="sum"), torch.rand),
    "huber": (nn.HuberLoss(), torch.randn),
    "smoothed labels": (nn.CrossEntropyLoss(label_smoothing=0.1), _labels),
}


def assert_backend(model, x, target):
    found = lipkern.explain(model, x)
    assert (found.path, found.backend) == ("fused", target.backend), found


def _stacked(result):
    return torch.stack(list(result.values())) if isinstance(result, dict) else result


def assert_accurate(result, exact, single=None):
    """Float64 agrees to 1e-10 of the largest entry; float32 to 5e-6, or thrice the error of `single()`."""
    assert result.shape == exact.shape
    result, exact = result.cpu(), exact.cpu()
    assert torch.equal(result.isnan(), exact.isnan())
    if not exact.numel():
        return
    error, largest = (result - exact).nan_to_num(0).abs().max(), exact.nan_to_num(0).abs().max()
    allowed = (1e-10 if result.dtype is torch.float64 else 5e-6) * largest
    if error > allowed and result.dtype is torch.float32 and single:
        allowed = 3 * (single().cpu() - exact).nan_to_num(0).abs().max()
    assert error <= allowed, f"error {error:.3g}, allowed {allowed:.3g}, largest entry {largest:.3g}"


def check(call, model, *data, **options):
    """Runs one public call, compares it with the reference in float64, and returns its result."""
    reference = getattr(lipkern.reference, call.__name__)
    result = call(model, *data, **options)
    dtype = next(model.parameters()).dtype
    rounded = map_arrays(lambda t: t.to(dtype) if t.is_floating_point() else t, data)
    exact = reference(copy.deepcopy(model).double(), *rounded, **options)
    assert not isinstance(exact, dict) or list(result) == list(exact)
    assert not _stacked(result).requires_grad
    assert_accurate(_stacked(result), _stacked(exact), lambda: _stacked(reference(model, *data, **options)))
    return result


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Net(nn.Module):
    """Two or three linear layers, used however `function(net, x)` likes."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.spare = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.function = function

    def forward(self, x):
        return self.function(self, x)
