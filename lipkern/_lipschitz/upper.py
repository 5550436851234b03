"""Upper bounds, and the bracket."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lipkern import _paths as paths
from lipkern._base import arithmetic
from lipkern._base.data import checked_chunk_size
from lipkern._base.errors import UnsupportedModel, checked_seed, non_negative_number, one_of, positive_number
from lipkern._base.result import Result
from lipkern._capture.rules import Selector
from lipkern._capture.subject import Subject
from lipkern._lipschitz import lower
from lipkern._lipschitz.domains import Region, checked_shape, first_layer_shape, region_of
from lipkern._lipschitz.graph import record_graph
from lipkern._lipschitz.jacobians import checked_p
from lipkern._lipschitz.methods import Bounds

_BRANCH_RTOL, _BRANCH_SECONDS = 1e-3, 10.0
_FEW_INPUTS, _FEW_NEURONS = 3, 100  # within either, branching usually closes the bracket
_SEARCH_SHARE = 0.3  # of the time limit, for the lower bound


def _bounds_for(
    subject: Subject,
    region: Region | None,
    shape: Sequence[int],
    p: float,
    output: Selector | None,
    name: str,
) -> Bounds:
    return Bounds(record_graph(subject, shape, output, name), p, region.ends if region else None)


def lipschitz_upper(
    model: nn.Module,
    domain: Any = None,
    *,
    p: float = 2,
    method: str = "auto",
    input_shape: int | Sequence[int] | None = None,
    output: Selector | None = None,
) -> float:
    """An upper bound on the model's Lipschitz constant: sound in exact arithmetic, or refused.

    Args:
        domain: A `Box` or `Ball` to which the bound is local. With None, or points, it is global.
        p: 1, 2 or ``math.inf``: the norm on inputs and outputs alike.
        method: "product" multiplies each operation's constant. "fast" and "sdp" take dense layers through
            the closed-form and the optimised recursion. "branch" splits the domain for up to 10 s.
            "auto" is the smallest of the first three, with fewer steps of "sdp" on wide networks.
        input_shape: That of one sample, if neither the domain nor a first linear layer gives it.
        output: Picks the tensor of interest from the model's raw output.

    >>> round(lipschitz_upper(nn.Sigmoid(), input_shape=3), 6)
    0.25
    """
    deadline = time.monotonic() + _BRANCH_SECONDS
    subject, p = Subject(model), checked_p(p)
    one_of("method", method, ("auto", "product", "fast", "sdp", "branch"))
    shape = None if input_shape is None else checked_shape("input_shape", input_shape)
    region = region_of(domain, subject, shape)
    own = region.shape if region else None
    if region is None and domain is not None:
        own = lower.points_batch(subject, domain, "domain").sample_shape()
    if None not in (own, shape) and own != shape:
        raise ValueError(f"input_shape must be the domain's, {own}, got {shape}")
    known = shape if own is None else own
    shape = first_layer_shape(model, "Pass input_shape.") if known is None else known
    bounds = _bounds_for(subject, region, shape, p, output, "input_shape" if domain is None else "domain")
    with arithmetic.plain_values(torch.device("cpu")):
        if region and region.is_point:
            return 0.0
        if method == "branch":
            return bounds.branch(lower=0.0, upper=bounds.fast(), rtol=_BRANCH_RTOL, deadline=deadline).upper
        if method in ("product", "fast"):
            return bounds.product() if method == "product" else bounds.fast()
        return bounds.sdp(is_rationed=True) if method == "auto" else bounds.whole_sdp()


@dataclasses.dataclass(frozen=True, repr=False)
class Bracket(Result):
    """``lower <= the constant <= upper``. `point`, one sample, attains `lower`, and `method` gave `upper`.

    >>> lipschitz_bounds(nn.Tanh(), torch.zeros(1, 1))
    Bracket(lower=1, upper=1, point=[0], method='product', converged=True)
    """

    lower: float
    upper: float
    point: Tensor | None
    method: str
    converged: bool

    def __str__(self) -> str:
        ratio = f"a ratio of {self.upper / self.lower:.4g}, " if self.lower else ""
        state = "converged" if self.converged else "not converged"
        ends = f"between {self.lower:.6g} and {self.upper:.6g}"
        return f'Lipschitz constant {ends} ({ratio}by "{self.method}", {state})'


def _branching_is_promising(bounds: Bounds, region: Region) -> bool:
    chain = bounds.chain(bounds.last)
    if all(bend.curve.negative_slope is not None for bend in chain.bends):
        return region.width <= 2 or sum(map(len, chain.biases[:-1])) <= _FEW_NEURONS
    return region.width <= _FEW_INPUTS


def lipschitz_bounds(
    model: nn.Module,
    domain: Any,
    *,
    p: float = 2,
    rtol: float = 1e-3,
    seconds: float = 10.0,
    seed: int = 0,
    output: Selector | None = None,
    chunk_size: int | None = None,
) -> Bracket:
    """Brackets the Lipschitz constant, trying stronger methods until ``upper <= (1 + rtol) lower``.

    The bracket is sound whenever it stops. The bounds "product" and "fast" are always computed, also past
    `seconds`. With points as the domain, the upper bound is global.

    Returns:
        `.lower`, `.upper`, `.point`, `.method` and `.converged`.

    >>> from lipkern import Box
    >>> print(lipschitz_bounds(nn.Tanh(), Box(-1, 1, shape=1)))
    Lipschitz constant between 1 and 1 (a ratio of 1, by "product", converged)
    """
    start, subject, p = time.monotonic(), Subject(model), checked_p(p)
    rtol, seconds = non_negative_number("rtol", rtol), positive_number("seconds", seconds)
    deadline, region = start + seconds, region_of(domain, subject)
    batch = lower.domain_batch(subject, domain, region)
    bounds = _bounds_for(subject, region, batch.sample_shape() or (), p, output, "domain")
    search = lower.Search(
        paths.choose(subject, batch, output), region, batch, p, checked_chunk_size(chunk_size),
        seed=checked_seed(seed, lower.LEAST_SEED), deadline=start + _SEARCH_SHARE * seconds,
    )  # fmt: skip
    best = search.run()
    with arithmetic.plain_values(torch.device("cpu")):
        uppers = {"product": 0.0 if region and region.is_point else bounds.product()}
        plan = ["fast", "sdp"]
        if region and bounds.is_one_chain and not region.is_point:
            plan.insert(1 if _branching_is_promising(bounds, region) else 2, "branch")
        for method in plan:
            upper, now = min(uppers.values()), time.monotonic()
            if upper <= (1 + rtol) * best.value or (method != "fast" and now >= deadline):
                break
            share = 1.0 if method == plan[-1] else 0.8 if method == "branch" else 0.6
            until = now + share * (deadline - now)
            if method == "branch" and region:
                uppers[method], _, point = bounds.branch(
                    lower=best.value, upper=upper, rtol=rtol, deadline=until
                )
                if point is not None:
                    found = search.confirmed(region.nearest(point.view(1, *region.shape)))
                    best = max(best, found, key=float)
            else:
                uppers[method] = bounds.fast() if method == "fast" else bounds.sdp(until)
    method, upper = min(uppers.items(), key=lambda item: item[1])
    if best.value > upper * (1 + 1e-6):
        raise UnsupportedModel(
            f"a slope of {best.value:.6g} exceeds the upper bound of {upper:.6g}, so the model does "
            "something that its recorded operations do not show. Write it in plain torch calls."
        )
    # Some of torch's backward passes hold float32 constants, which can lift an exact witness a little.
    value = min(best.value, upper)
    return Bracket(value, upper, best.point, method, upper <= (1 + rtol) * value)
