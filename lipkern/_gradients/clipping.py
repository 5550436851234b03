"""Sums of clipped, or otherwise weighted, per-sample gradients."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lipkern import _paths as paths
from lipkern._base import arithmetic, memory
from lipkern._base.data import checked_chunk_size
from lipkern._base.errors import is_infinity, one_of, optional_callable, positive_number
from lipkern._base.result import Result
from lipkern._base.values import real_tensor
from lipkern._capture import rules
from lipkern._capture.subject import Subject
from lipkern._kernels.layers import lengths
from lipkern._paths.path import Piece, Visitor

_CHUNKS_HELD = 32  # of gradients kept while `weight` waits for all the norms; past that they are made again


@dataclasses.dataclass(frozen=True, repr=False)
class ClippedGrads(Result):
    """`grads` holds each parameter's sum over the samples. `norms`, before clipping, and `losses` are [N].

    >>> clipped_grads(nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0]]), max_norm=1).numpy().norms
    array([5.], dtype=float32)
    """

    grads: dict[str, Tensor]
    norms: Tensor
    losses: Tensor


def _limit(name: str, value: Any) -> float:
    return math.inf if is_infinity(value) else positive_number(name, value)


def _limits(max_norm: Any, names: list[str]) -> list[float]:
    if not isinstance(max_norm, Mapping):
        return [_limit("max_norm", max_norm)]
    if wrong := [name for name in (*names, *max_norm) if name not in names or name not in max_norm]:
        fault = "lacks" if wrong[0] in names else "has"
        raise ValueError(
            f"max_norm must name exactly the parameters that count, got a dict that {fault} {wrong[0]!r}"
        )
    return [_limit(f"max_norm[{name!r}]", max_norm[name]) for name in names]


def _factors_from(weight: Callable[[Tensor], Any], norms: Tensor) -> Tensor:
    factors = real_tensor("the result of weight", weight(norms.clone())).to(norms)
    if factors.shape != norms.shape:
        raise ValueError(
            f"weight must return one factor for each of {len(norms)} samples, "
            f"got shape {tuple(factors.shape)}"
        )
    return factors


def clipped_grads(
    model: nn.Module,
    x: Any,
    y: Any = None,
    loss: rules.LossFunction | None = None,
    *,
    max_norm: float | Mapping[str, float] | None = None,
    weight: Callable[[Tensor], Any] | None = None,
    nonfinite: str = "propagate",
    dtype: torch.dtype | None = None,
    parameters: Iterable[str] | None = None,
    chunk_size: int | None = None,
) -> ClippedGrads:
    """The sum of the samples' gradients, each times a factor. It adds no noise.

    The other arguments are those of `grad_norms`. Give one of `max_norm` and `weight`.

    Args:
        max_norm: The factor is min(1, max_norm / norm). A dict names every parameter, and clips each alone.
        weight: Is called once, on all N norms, and returns the N factors.
        nonfinite: "skip" leaves out the samples whose norm is not finite.

    >>> clipped_grads(nn.Linear(2, 1, bias=False), torch.tensor([[3.0, 4.0], [0.0, 0.5]]), max_norm=1).grads
    {'weight': tensor([[0.6000, 1.3000]])}
    """
    subject, chunk_size = Subject(model, dtype), checked_chunk_size(chunk_size)
    names, batch = subject.trainable(parameters), subject.batch(x, y)
    rules.check_loss(loss, y)
    one_of("nonfinite", nonfinite, ("propagate", "skip"))
    optional_callable("weight", weight)
    if (max_norm is None) == (weight is None):
        raise ValueError(
            f"exactly one of max_norm and weight must be given, got {'neither' if weight is None else 'both'}"
        )
    remedy = "Pass fewer samples at a time."
    memory.require_room("the norms and losses", (2, batch.size), subject.result_dtype, subject.device, remedy)
    norms, losses = torch.empty(2, batch.size, dtype=subject.result_dtype, device=subject.device)
    limits = norms.new_tensor([] if weight else _limits(max_norm, names))[:, None]
    path, grads = paths.choose(subject, batch), dict[str, Tensor]()

    def sweep(visit: Visitor) -> None:
        for place, chunk in batch.chunks(chunk_size or path.default_chunk(batch)):
            path.visit_gradients(chunk, loss, names, lambda places, piece: visit(place.start + places, piece))  # noqa: B023

    def add(places: Tensor, piece: Piece, factors: Tensor) -> None:
        is_finite = norms[places].isfinite()
        kept = is_finite.nonzero()[:, 0] if nonfinite == "skip" and not is_finite.all() else None
        with arithmetic.plain_values(subject.device):
            for name, total in zip(names, piece.weighted_sums(factors, kept)):
                grads[name] = grads[name].add_(total) if name in grads else total

    def measure(places: Tensor, piece: Piece) -> None:
        norms[places], losses[places] = lengths(piece.norms, 0), piece.losses.to(losses)

    def clip(places: Tensor, piece: Piece) -> None:
        measure(places, piece)
        sizes = piece.norms if isinstance(max_norm, Mapping) else norms[places]
        add(places, piece, (limits / sizes).clamp(max=1))

    if weight is None:
        sweep(clip)
    else:
        held: list[tuple[Tensor, Piece]] = []
        room = _CHUNKS_HELD * memory.samples_per_chunk(1, subject.device)
        replay = rules.random_replay(subject.device)

        def hold(places: Tensor, piece: Piece) -> None:
            nonlocal room
            measure(places, piece)
            held.append((places, piece))
            if (room := room - piece.bytes) < 0:
                held.clear()

        sweep(hold)
        factors = _factors_from(weight, norms)
        for places, piece in held:
            add(places, piece, factors[places][None])
        if room < 0:
            with replay():  # the same dropout masks again
                sweep(lambda places, piece: add(places, piece, factors[places][None]))
    zeros = {name: norms.new_zeros(subject.parameters[name].shape) for name in names if name not in grads}
    return ClippedGrads(grads or zeros, norms, losses)
