"""Any model that `vmap` can take, many samples at a time. What it cannot take falls to the loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lipkern._base import memory
from lipkern._base.data import Batch, arrays_in, call_model
from lipkern._capture import guard, rules
from lipkern._capture.recorder import Declined
from lipkern._capture.rules import LossFunction, Selector
from lipkern._capture.subject import Subject
from lipkern._capture.taps import Sweep
from lipkern._kernels import spectral
from lipkern._kernels.terms import Summand, alike, joined, of_outputs, reordered
from lipkern._paths.loop import LoopPath
from lipkern._paths.path import Explanation, Pairing, Path, Piece, Visitor
from lipkern._paths.sweeper import FEW_SAMPLES, Sweeper, Work

_MOST_OUTPUTS = 64  # beyond this, a Jacobian product is cheaper by the loop's second derivative


def _unit(sweep: Sweep, output: int) -> Tensor:
    return sweep.values.new_zeros(sweep.values.shape[1]).index_fill_(
        0, torch.tensor(output, device=sweep.values.device), 1
    )


def _in_order(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    places, rows = zip(*parts)
    return torch.cat(rows)[torch.cat(places).argsort()]


class FactoredPath(LoopPath):
    def __init__(self, subject: Subject, output: Selector | None, reason: str, example: Batch) -> None:
        """`reason` says why the model is no MLP."""
        super().__init__(subject, output)
        self.reason = reason
        self.example, self.sweeper, self._term_elements = example, Sweeper(subject), 0

    def _output_of(self, x: Any, _: Any) -> Tensor:
        return rules.selected_output(self.output, call_model(self.subject.model, x)).flatten()

    def _rows(
        self, batch: Batch, names: list[str], work: Work[Tensor], *, of_inputs: bool = False
    ) -> Tensor | None:
        """A row for each sample from the model's outputs, NaN by rule; or None at an obstacle."""
        parts: list[tuple[Tensor, Tensor]] = []

        def marked(sweep: Sweep, places: Tensor, data: Any) -> tuple[Tensor, Tensor]:
            rows = work(sweep, places, data).to(self.subject.result_dtype)
            return places, rows.masked_fill(
                rules.spoilt_samples(data[0]).view(-1, *[1] * (rows.ndim - 1)), math.nan
            )

        done = self.sweeper.run(
            batch,
            names,
            self._output_of,
            marked,
            parts.append,
            of_inputs=of_inputs,
        )
        return _in_order(parts) if done == batch.size else None

    def explain(self, batch: Batch, loss: LossFunction | None) -> Explanation:
        def any_output(raw: Any, _: Any) -> Tensor:
            return torch.stack(
                [tensor.sum() for tensor in arrays_in(raw) if tensor.is_floating_point()]
            ).sum()

        names = [name for name, parameter in self.subject.parameters.items() if parameter.requires_grad]
        counts: list[int] = []
        few = batch.take(0, FEW_SAMPLES) if batch.size else Batch(*batch.sample(0), batch.device, batch.dtype)

        def count_factored(sweep: Sweep, *_: Any) -> int:
            return sum(bool(each.uses) for each in sweep.gradients(sweep.values.new_ones(()), is_last=True))

        self.sweeper.run(few, names, self._loss_of(loss or any_output), count_factored, counts.append)
        if self.sweeper.obstacle:
            return Explanation(
                "loop", "torch", f"the model goes one sample at a time, as {self.sweeper.obstacle}"
            )
        return Explanation(
            "factored",
            "torch",
            f"{max(counts)} of {len(names)} parameters are held as factors; it is no MLP, as {self.reason}",
        )

    def _loss_of(self, loss: LossFunction | None) -> Callable[[Any, Any], Tensor]:
        return lambda x, y: rules.scalar_loss(loss, call_model(self.subject.model, x), y)

    def visit_gradients(
        self, batch: Batch, loss: LossFunction | None, names: list[str], visit: Visitor
    ) -> None:
        def work(sweep: Sweep, places: Tensor, data: Any) -> tuple[Tensor, Piece]:
            gradients, losses = (
                sweep.gradients(sweep.values.new_ones(()), is_last=True),
                sweep.values.detach(),
            )
            spoilt = rules.spoilt_samples(data[0], data[1], losses)
            return places, Piece.of(gradients, losses, spoilt, sweep.bytes_per_sample * sweep.samples)

        done = self.sweeper.run(batch, names, self._loss_of(loss), work, lambda result: visit(*result))
        if done < batch.size:
            super().visit_gradients(
                batch.take(done, batch.size), loss, names, lambda places, piece: visit(done + places, piece)
            )

    def outputs(self, batch: Batch) -> Tensor:
        rows = self._rows(batch, [], lambda sweep, *_: sweep.values.detach())
        return super().outputs(batch) if rows is None else rows

    def _terms(self, sweep: Sweep, places: Tensor, data: Any) -> tuple[Tensor, list[Summand]]:
        outputs, spoilt = sweep.values.shape[1], rules.spoilt_samples(data[0])
        whole_bytes = sweep.dtype.itemsize * outputs * self.direction_size(sweep.names)
        tile = max(1, memory.FACTOR_BYTES // (2 * whole_bytes + 1))
        by_output = [
            [each.summand(tile) for each in sweep.gradients(_unit(sweep, o), is_last=o + 1 == outputs)]
            for o in range(outputs)
        ]
        return places, [of_outputs(same, spoilt) for same in zip(*alike(*by_output))]

    def kernel_terms(self, batch: Batch, names: list[str], pairing: Pairing) -> list[Summand]:
        parts: list[tuple[Tensor, list[Summand]]] = []
        if self.sweeper.run(batch, names, self._output_of, self._terms, parts.append) < batch.size:
            return super().kernel_terms(batch, names, pairing)
        order = torch.cat([places for places, _ in parts]).argsort()
        return [reordered(term, order) for term in joined([terms for _, terms in parts]) if term[1].numel()]

    def term_elements(self, names: list[str], outputs: int) -> int:
        if not self._term_elements and self.example.size and outputs <= _MOST_OUTPUTS:
            terms = self.kernel_terms(self.subject.batch(self.example.take(0, 1).x), names, "paired")
            self._term_elements = sum(term[0].numel() + term[1].numel() for term in terms)
        return self._term_elements or super().term_elements(names, outputs)

    def pull_back(self, batch: Batch, names: list[str], weights: Tensor) -> Tensor:
        directions, count = weights.new_zeros(weights.shape[2], self.direction_size(names)), weights.shape[2]

        def work(sweep: Sweep, places: Tensor, data: Any) -> Tensor:
            ones = weights.new_ones(sweep.samples).masked_fill(rules.spoilt_samples(data[0]), math.nan)
            columns = (sweep.gradients(weights[places, :, c], is_last=c + 1 == count) for c in range(count))
            return torch.stack(
                [torch.cat([g.weighted_sum(ones).flatten() for g in each]) for each in columns]
            )

        done = self.sweeper.run(batch, names, self._output_of, work, directions.add_)
        return directions if done == batch.size else super().pull_back(batch, names, weights)

    def push_forward(self, batch: Batch, names: list[str], directions: Tensor) -> Tensor:
        blocks = directions.split([self.subject.parameters[name].numel() for name in names], 1)

        def work(sweep: Sweep, *_: Any) -> Tensor:
            outputs = sweep.values.shape[1]
            if outputs > _MOST_OUTPUTS:
                raise Declined("it has too many outputs for one backward pass each")
            rows = directions.new_zeros(sweep.samples, outputs, len(directions))
            for output in range(outputs):
                for each, block in zip(
                    sweep.gradients(_unit(sweep, output), is_last=output + 1 == outputs), blocks
                ):
                    for some, gradients in each.formed():
                        rows[some, output] += gradients @ block.T
            return rows

        rows = self._rows(batch, names, work)
        return super().push_forward(batch, names, directions) if rows is None else rows

    def _input_rows(self, sweep: Sweep, x: Any, weights: Tensor, *, is_last: bool) -> Tensor:
        leaves = [tensor for tensor in arrays_in(x) if tensor.requires_grad]
        found = sweep.backward(weights, leaves, is_last=is_last)
        parts = (torch.zeros_like(leaf) if g is None else g for leaf, g in zip(leaves, found))
        return torch.cat([part.reshape(sweep.samples, -1) for part in parts], 1).to(self.subject.result_dtype)

    def _jacobians(self, sweep: Sweep, _: Tensor, data: Any) -> Tensor:
        outputs = sweep.values.shape[1]
        rows = [
            self._input_rows(sweep, data[0], _unit(sweep, o), is_last=o + 1 == outputs)
            for o in range(outputs)
        ]
        return torch.stack(rows, 1)

    def input_jacobians(self, batch: Batch) -> Tensor:
        rows = self._rows(batch, [], self._jacobians, of_inputs=True)
        return super().input_jacobians(batch) if rows is None else rows

    def input_gradients(self, batch: Batch, weights: Tensor) -> Tensor:
        rows = self._rows(
            batch,
            [],
            lambda sweep, places, data: self._input_rows(sweep, data[0], weights[places], is_last=True),
            of_inputs=True,
        )
        return super().input_gradients(batch, weights) if rows is None else rows

    def input_norms(
        self, batch: Batch, p: float, free: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        def work(sweep: Sweep, places: Tensor, data: Any) -> Tensor:
            jacobians = self._jacobians(sweep, places, data)
            return spectral.operator_norms(jacobians if free is None else jacobians[:, :, free], p)

        norms = self._rows(batch, [], work, of_inputs=True)
        return super().input_norms(batch, p, free) if norms is None else (norms, *norms.max(0))

    def frozen(self) -> Path:
        return FactoredPath(guard.frozen(self.subject), self.output, self.reason, self.example)

    def in_float64(self) -> Path:
        return FactoredPath(self.subject.in_float64(), self.output, self.reason, self.example)
