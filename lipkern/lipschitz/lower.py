"""Lower bounds: the largest Jacobian norm that a search finds."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lipkern import paths
from lipkern.capture.rules import Selector
from lipkern.capture.subject import Subject
from lipkern.data import Batch, checked_chunk_size
from lipkern.distributed import Team
from lipkern.errors import UnsupportedModel, whole_number
from lipkern.lipschitz import witness
from lipkern.lipschitz.domains import Box, Region
from lipkern.lipschitz.jacobians import checked_p, require_differentiable
from lipkern.paths import Path


@dataclasses.dataclass(frozen=True)
class LowerBound:
    """`value` is the norm of the Jacobian at `point`, in float64. With no points they are 0 and None."""

    value: float
    point: Tensor | None

    def __float__(self) -> float:
        return self.value


def _best_point(path: Path, chunks: Iterable[Tensor], p: float, free: Tensor | None) -> Tensor | None:
    best: tuple[Tensor, Tensor] | None = None
    for points in chunks:
        _, largest, where = path.input_norms(path.subject.batch(points), p, free)
        point = points.index_select(0, where.view(1))[0]
        if best is not None:
            stays = (best[0] >= largest) | best[0].isnan()
            largest, point = best[0].where(stays, largest), best[1].where(stays, point)
        best = largest, point
    return None if best is None else best[1]


def _off_kinks(chunks: Iterable[Tensor], region: Region | None) -> Iterator[Tensor]:
    """The points, each moved slightly at random."""
    generator = torch.Generator().manual_seed(0)
    for points in chunks:
        size = points.abs().reshape(len(points), -1).amax(1).view(-1, *[1] * (points.ndim - 1))
        reach = size.where(size > 0, 1) * max(1e-5, 4 * torch.finfo(points.dtype).eps)
        moved = points + reach * torch.randn(points.shape, generator=generator).to(points)
        yield region.nearest(moved) if region else moved


def _search(
    path: Path, chunks: Callable[[], Iterator[Tensor]], p: float, region: Region | None
) -> LowerBound:
    exact, free = path.in_float64(), region.free if region else None
    for points in (chunks(), _off_kinks(chunks(), region)):
        if (point := _best_point(path, points, p, free)) is None:
            return LowerBound(0.0, None)
        found = witness.examine(exact, point, p, free)
        if found.is_confirmed:
            break
    if not found.is_confirmed and not path.is_true_derivative:
        raise UnsupportedModel(
            f"autograd gives a slope of {found.value:.6g} where a difference quotient gives "
            f"{found.quotient:.6g}, so the backward pass is not the model's derivative. "
            "Remove the detach, gradient hook or custom backward pass."
        )
    return LowerBound(found.value, point)


def points_batch(subject: Subject, domain: Any, name: str) -> Batch:
    if not hasattr(domain, "__array__") and not isinstance(domain, torch.utils.data.DataLoader):
        raise TypeError(f"{name} must be a Box or a tensor of points, got {type(domain).__name__}")
    batch = subject.batch(domain, name=name)
    require_differentiable(batch)
    return batch


def lipschitz_lower(
    model: nn.Module,
    domain: Box | Any,
    *,
    p: float = 2,
    samples: int = 6000,
    ascent_steps: int = 0,
    seed: int = 0,
    dtype: torch.dtype | None = None,
    output: Selector | None = None,
    chunk_size: int | None = None,
    group: Any = None,
) -> LowerBound:
    """A lower bound on the model's Lipschitz constant: the largest Jacobian norm among samples.

    The winner is evaluated again in float64 and confirmed by a difference quotient.

    Args:
        domain: A `Box` to sample uniformly, or a tensor of points [N, ...], which are all used.
        p: 1, 2 or ``math.inf``: the norm on inputs and outputs alike.
        samples, seed: How many points to draw from a box, and from which stream.
        ascent_steps: 0, which is plain sampling.
        output: Picks the tensor of interest from the model's raw output.
        chunk_size: Samples at a time. The default bounds memory by itself.
        dtype: `torch.float64` searches in double precision, whatever the model's dtype.
        group: A process group. Ranks share out a box's samples, or each passes its own points.

    Returns:
        `.value`, a float, and `.point`, the sample that attains it.

    >>> round(lipschitz_lower(nn.Tanh(), Box(-1, 1, shape=1)).value, 4)
    1.0
    """
    team = Team(group)
    with team.together() as facts:
        subject, p, chunk_size = Subject(model, dtype), checked_p(p), checked_chunk_size(chunk_size)
        samples, seed = whole_number("samples", samples, 1), whole_number("seed", seed, -(2**63))
        if whole_number("ascent_steps", ascent_steps, 0):
            raise ValueError(
                f"ascent_steps must be 0, as the bound comes from sampling alone, got {ascent_steps}"
            )
        region = Region(domain, model, subject.device, subject.dtype) if isinstance(domain, Box) else None
        batch = (
            subject.batch(region.low[None], name="domain")
            if region
            else points_batch(subject, domain, "domain")
        )
        path = paths.choose_deterministic(subject, batch, output)
        facts |= team.describe(subject) | {"p": p}
    step = chunk_size or path.default_chunk(batch)

    def chunks() -> Iterator[Tensor]:
        if region:
            shares = (block[team.rank :: team.size] for block in region.points(samples, seed))
            return (chunk for share in shares if len(share) for chunk in share.split(step))
        return (chunk.inputs() for _, chunk in batch.chunks(step))

    with team.together():
        own = LowerBound(0.0, region.low) if region and region.is_point else _search(path, chunks, p, region)
    bounds = [bound for bound in team.gather((own.value, own.point)) if bound[1] is not None]
    if not bounds:
        return own
    value, point = max(bounds, key=lambda bound: (math.isnan(bound[0]), bound[0]))
    return LowerBound(value, point.to(subject.device))
