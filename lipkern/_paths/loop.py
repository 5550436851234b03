"""Any model, one sample at a time through autograd."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lipkern._base import arithmetic, memory
from lipkern._base.data import Batch, call_model, map_arrays
from lipkern._capture import guard, rules
from lipkern._capture.rules import LossFunction, Selector
from lipkern._capture.subject import Subject
from lipkern._kernels import layers, spectral
from lipkern._kernels.terms import Summand, Term, joined
from lipkern._kernels.uses import Gradients
from lipkern._paths.path import Pairing, Path, Piece, Sums, Visitor

_CHUNKS_HELD = 4  # of whole gradients at a time


def _gradients(
    value: Tensor, groups: list[list[Tensor]], dtype: torch.dtype, *, graph: bool = False
) -> list[Tensor]:
    """The flat gradient of a scalar for each group of leaves, summed over the group."""
    leaves = [leaf for group in groups for leaf in group]
    if not value.requires_grad:
        return [group[0].new_zeros(group[0].numel(), dtype=dtype) for group in groups]
    found = iter(
        torch.autograd.grad(value, leaves, retain_graph=True, create_graph=graph, materialize_grads=True)
    )
    parts = ([next(found).to_dense().flatten().to(dtype) for _ in group] for group in groups)
    sums = [sum(rest, first) for first, *rest in parts]
    return sums if graph else [gradient.detach() for gradient in sums]


def _by_second_derivative(value: Tensor, groups: list[list[Tensor]], directions: Tensor) -> Tensor | None:
    """J d [O, columns] as the derivative of J^T w by w, or None where the backward pass has none."""
    weights = torch.arange(len(value)).to(directions).cos().add(2).requires_grad_()
    try:
        pulled = torch.cat(_gradients(value.to(weights.dtype) @ weights, groups, weights.dtype, graph=True))
        dots = directions @ pulled
        columns = [torch.autograd.grad(dots[c], weights, retain_graph=True)[0] for c in range(len(dots))]
    except RuntimeError:
        return None
    # A custom backward pass may hide part of its dependence on w, and then w . J d is not J^T w . d.
    found = torch.stack(columns, 1)
    allowed = 16 * torch.finfo(value.dtype).eps * (directions.abs() @ pulled.abs() + weights @ found.abs())
    return found if ((weights @ found - dots).abs() <= allowed).all() else None


class LoopPath(Path):
    """The base of `FactoredPath`, which falls back on these methods."""

    def __init__(self, subject: Subject, output: Selector | None) -> None:
        self.subject, self.output = subject, output

    def _evaluate(self, session: guard.Session, x: Any) -> Tensor:
        value = session.run(lambda: rules.selected_output(self.output, call_model(self.subject.model, x)))
        guard.refuse_reentrant_checkpoints(value)
        return value.flatten()

    def _loss(self, session: guard.Session, loss: LossFunction | None, x: Any, y: Any) -> Tensor:
        value = session.run(lambda: rules.scalar_loss(loss, call_model(self.subject.model, x), y))
        guard.refuse_reentrant_checkpoints(value)
        return value

    def _jacobian(self, value: Tensor, groups: list[list[Tensor]], is_spoilt: bool) -> Tensor:
        entries = (value[index] for index in range(len(value)))  # unbinding would make each pass cost O
        rows = torch.stack(
            [torch.cat(_gradients(entry, groups, self.subject.result_dtype)) for entry in entries]
        )
        return rows.fill_(math.nan) if is_spoilt else rows

    def _sample_outputs(
        self, session: guard.Session, batch: Batch, names: list[str]
    ) -> Iterator[tuple[Tensor, list[list[Tensor]], bool]]:
        """Each sample's flat outputs, the leaves for each name, and whether it is NaN by rule."""
        groups = [session.leaves(name) for name in names]
        for index in range(batch.size):
            x, _ = batch.sample(index)
            is_spoilt = rules.is_spoilt(x)
            yield self._evaluate(session, x), groups, is_spoilt

    def visit_gradients(
        self, batch: Batch, loss: LossFunction | None, names: list[str], visit: Visitor
    ) -> None:
        kind, device = self.subject.result_dtype, self.subject.device
        likes = [
            torch.zeros((), dtype=kind, device=device).expand(self.subject.parameters[name].shape)
            for name in names
        ]
        size = kind.itemsize * self.direction_size(names)
        for place, chunk in batch.chunks(memory.samples_per_chunk(size // _CHUNKS_HELD + 4096, device)):
            with guard.session(self.subject) as session:
                groups, values, rows = [session.leaves(name) for name in names], [], []
                for index in range(chunk.size):
                    value = self._loss(session, loss, *chunk.sample(index))
                    rows.append(_gradients(value, groups, kind))
                    values.append(value.detach())
            gradients = [
                Gradients(chunk.size, like, [], torch.stack(column))
                for like, column in zip(likes, zip(*rows))
            ]
            losses, rows = torch.stack(values), []
            piece = Piece.of(
                gradients,
                losses,
                rules.spoilt_samples(chunk.inputs(), chunk.targets(), losses),
                size * chunk.size,
            )
            visit(place.start + torch.arange(chunk.size, device=device), piece)

    def refuse_random(self, batch: Batch) -> None:
        with guard.session(self.subject) as session:
            rules.refuse_random(lambda: self._evaluate(session, batch.sample(0)[0]), self.subject.device)

    def default_chunk(self, batch: Batch) -> int:
        # A sample's results are a few small tensors, each with about a kilobyte of overhead.
        return memory.samples_per_chunk(4096, torch.device("cpu"))

    def count_outputs(self, batch: Batch) -> int:
        with guard.session(self.subject) as session:
            return len(self._evaluate(session, batch.sample(0)[0]))

    def outputs(self, batch: Batch) -> Tensor:
        with guard.session(self.subject) as session:
            rows = [self._evaluate(session, batch.sample(index)[0]).detach() for index in range(batch.size)]
        return torch.stack(rows).to(self.subject.result_dtype)

    def gradient_norms(self, batch: Batch, loss: LossFunction | None, names: list[str]) -> list[Tensor]:
        norms = torch.empty(
            len(names), batch.size, dtype=self.subject.result_dtype, device=self.subject.device
        )

        def keep(places: Tensor, piece: Piece) -> None:
            norms[:, places] = piece.norms

        self.visit_gradients(batch, loss, names, keep)
        return [*norms, layers.lengths(norms, 0)]

    def gradient_sums(self, batch: Batch, loss: LossFunction | None, names: list[str]) -> Sums:
        totals: list[Tensor] = []

        def add(_: Tensor, piece: Piece) -> None:
            with arithmetic.plain_values(self.subject.device):
                parts = piece.weighted_sums(torch.ones_like(piece.norms[:1]), None)
                parts += piece.norms.sum(1), piece.losses.sum(dtype=self.subject.result_dtype)
                totals[:] = map(Tensor.add_, parts, totals) if totals else parts

        self.visit_gradients(batch, loss, names, add)
        return Sums(totals[:-2], *totals[-2:])

    def kernel_terms(self, batch: Batch, names: list[str], pairing: Pairing) -> list[Summand]:
        """One for each name, as the factored path has them."""
        with guard.session(self.subject) as session:
            jacobians = [
                self._jacobian(*sample)[None] for sample in self._sample_outputs(session, batch, names)
            ]
        whole = joined([[Term.whole(jacobian)] for jacobian in jacobians])[0][1]
        blocks = whole.split([self.subject.parameters[name].numel() for name in names], 2)
        return [Term.whole(block) for block in blocks if block.numel()]

    def term_elements(self, names: list[str], outputs: int) -> int:
        return outputs * self.direction_size(names)

    def direction_size(self, names: list[str]) -> int:
        return sum(self.subject.parameters[name].numel() for name in names)

    def pull_back(self, batch: Batch, names: list[str], weights: Tensor) -> Tensor:
        with guard.session(self.subject) as session:
            weights = weights.clone()  # it may be an inference tensor
            directions = weights.new_zeros(weights.shape[2], self.direction_size(names))
            for own, (value, groups, is_spoilt) in zip(weights, self._sample_outputs(session, batch, names)):
                if len(value) <= own.shape[1]:
                    directions.addmm_(own.T, self._jacobian(value, groups, is_spoilt))
                else:
                    directions += self._jacobian(value.to(own.dtype) @ own, groups, is_spoilt)
        return directions

    def push_forward(self, batch: Batch, names: list[str], directions: Tensor) -> Tensor:
        rows = []
        with guard.session(self.subject) as session:
            directions = directions.clone()
            for value, groups, is_spoilt in self._sample_outputs(session, batch, names):
                found = (
                    _by_second_derivative(value, groups, directions)
                    if len(value) > len(directions) + 1
                    else None
                )
                if found is None:
                    entries = (self._jacobian(value[o : o + 1], groups, False) for o in range(len(value)))
                    found = torch.cat([entry @ directions.T for entry in entries])
                rows.append(found.fill_(math.nan) if is_spoilt else found)
        return torch.stack(rows)

    def _input_jacobians(self, batch: Batch, weights: Tensor | None = None) -> Iterator[Tensor]:
        leaves: list[Tensor] = []

        def tracked(tensor: Tensor) -> Tensor:
            if not tensor.ndim or not tensor.is_floating_point():
                return tensor
            leaves.append(tensor.detach().requires_grad_())
            return leaves[-1].clone()

        with guard.session(self.subject) as session:
            for index in range(batch.size):
                leaves.clear()
                x = map_arrays(tracked, batch.sample(index)[0])
                value = self._evaluate(session, x)
                value = value if weights is None else (value @ weights[index].to(value, copy=True))[None]
                yield self._jacobian(value, [[leaf] for leaf in leaves], rules.is_spoilt(leaves))

    def input_jacobians(self, batch: Batch) -> Tensor:
        return torch.stack(list(self._input_jacobians(batch)))

    def input_gradients(self, batch: Batch, weights: Tensor) -> Tensor:
        return torch.cat(list(self._input_jacobians(batch, weights)))

    def input_norms(
        self, batch: Batch, p: float, free: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        with arithmetic.full_precision(self.subject.device):
            jacobians = (
                jacobian if free is None else jacobian[:, free] for jacobian in self._input_jacobians(batch)
            )
            norms = torch.stack([spectral.operator_norms(jacobian, p) for jacobian in jacobians])
        return norms, *norms.max(0)

    @property
    def is_true_derivative(self) -> bool:
        return False

    @property
    def may_have_kinks(self) -> bool:
        return True
