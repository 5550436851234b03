"""Any model that `vmap` can take, many samples at a time. What it cannot take falls to the loop."""

import contextlib
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lipkern import internals, memory
from lipkern.capture import guard, rules
from lipkern.capture.recorder import Declined
from lipkern.capture.rules import LossFunction, Selector
from lipkern.capture.subject import Subject
from lipkern.capture.taps import Diverged, Sweep
from lipkern.data import Batch, arrays_in, call_model, map_arrays
from lipkern.kernels import spectral
from lipkern.kernels.network import Term, joined_terms
from lipkern.paths.loop import LoopPath
from lipkern.paths.path import Explanation, Pairing, Path, Piece, Visitor

Result = TypeVar("Result")
Work = Callable[[Sweep, Tensor, Any], Result]  # takes a sweep, its samples' places, and their data
_CHUNKS_PER_SWEEP = 24  # a sweep holds this many times what an MLP's chunk does
_FIRST_SAMPLES = 2  # they show how much memory a sample takes
_MOST_OUTPUTS = 64  # beyond this, a Jacobian product is cheaper by the loop's second derivative


def _obstacle(subject: Subject) -> str | None:
    for module in subject.modules:
        if isinstance(module, torch.jit.ScriptModule):
            return "TorchScript hides its calls. Pass the module that it was made from"
        if isinstance(module, nn.RNNBase):
            return f"vmap cannot take {type(module).__name__}. Write its steps with linear layers"
    if any(map(internals.has_backward_hooks, subject.modules)):
        return "a module has a backward hook. Remove the hook"
    hooked = [
        name for name, parameter in subject.parameters.items() if internals.has_gradient_hooks(parameter)
    ]
    return f"the parameter {hooked[0]!r} has a gradient hook. Remove the hook" if hooked else None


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
        self.example, self.obstacle, self._term_elements = example, _obstacle(subject), 0

    def _output_of(self, x: Any, _: Any) -> Tensor:
        return rules.selected_output(self.output, call_model(self.subject.model, x)).flatten()

    def _groups(
        self,
        session: guard.Session,
        batch: Batch,
        names: list[str],
        function: Any,
        work: Work[Result],
        *,
        of_inputs: bool,
    ) -> tuple[list[Result], int]:
        """Runs the batch in groups that read the same values. Also returns the bytes that a sample took."""
        pending: list[tuple[Tensor, list[Any]]] = [(torch.arange(batch.size, device=batch.device), [])]
        whole, results, size = (batch.inputs(), batch.targets()), [], 0
        while pending:
            places, expected = pending.pop()
            x, y = map_arrays(lambda tensor: tensor[places] if tensor.ndim else tensor, whole)  # noqa: B023
            for tensor in arrays_in(x) if of_inputs else ():
                tensor.requires_grad_(tensor.ndim > 0 and tensor.is_floating_point())
            try:
                sweep = Sweep(session, names, function, x, y, expected)
            except Diverged as split:
                if split.values.isnan().any():
                    raise Declined("it reads a NaN into Python") from None
                pending += [
                    (places[split.values == v], [*split.earlier, v.item()]) for v in split.values.unique()
                ]
                continue
            results.append(work(sweep, places, (x, y)))
            size = max(size, sweep.bytes_per_sample)
        return results, size

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[guard.Session]:
        """Notes any failure as the obstacle. An error of the model's own comes again in the loop."""
        with guard.session(self.subject, saves_parameters=False) as session:
            warnings.filterwarnings("ignore", "There is a performance drop")
            try:
                yield session
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Declined as reason:
                self.obstacle = str(reason)
            except Exception as error:
                self.obstacle = (
                    f"under vmap it raised {type(error).__name__}: {textwrap.shorten(str(error), 240)}"
                )

    def _sweeps(
        self,
        batch: Batch,
        names: list[str],
        function: Any,
        work: Work[Result],
        use: Callable[[int, Result], None],
        *,
        of_inputs: bool = False,
    ) -> int:
        """Calls use(start, result) for each group. Returns the samples done before any obstacle."""
        start, step = 0, batch.size if batch.size <= _FIRST_SAMPLES + 1 else _FIRST_SAMPLES
        while start < batch.size and not self.obstacle:
            with self._attempt() as session:
                results, size = self._groups(
                    session, batch.take(start, start + step), names, function, work, of_inputs=of_inputs
                )
            if self.obstacle:
                break
            while results:
                use(start, results.pop())
            start, step = (
                min(batch.size, start + step),
                memory.samples_per_chunk(size // _CHUNKS_PER_SWEEP, batch.device),
            )
        return start

    def _rows(
        self, batch: Batch, names: list[str], work: Work[Tensor], *, of_inputs: bool = False
    ) -> Tensor | None:
        """A row for each sample from the model's outputs, NaN by rule; or None at an obstacle."""
        parts: list[tuple[Tensor, Tensor]] = []

        def marked(sweep: Sweep, places: Tensor, data: Any) -> tuple[Tensor, Tensor]:
            rows = work(sweep, places + sum(len(done) for done, _ in parts), data).to(
                self.subject.result_dtype
            )
            return places, rows.masked_fill(
                rules.spoilt_samples(data[0]).view(-1, *[1] * (rows.ndim - 1)), math.nan
            )

        done = self._sweeps(
            batch,
            names,
            self._output_of,
            marked,
            lambda start, r: parts.append((start + r[0], r[1])),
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
        few = (
            batch.take(0, _FIRST_SAMPLES)
            if batch.size
            else Batch(*batch.sample(0), batch.device, batch.dtype)
        )

        def count_factored(sweep: Sweep, *_: Any) -> int:
            return sum(bool(each.uses) for each in sweep.gradients(sweep.values.new_ones(()), is_last=True))

        self._sweeps(
            few, names, self._loss_of(loss or any_output), count_factored, lambda _, n: counts.append(n)
        )
        if self.obstacle:
            return Explanation("loop", "torch", f"the model goes one sample at a time, as {self.obstacle}")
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

        done = self._sweeps(
            batch, names, self._loss_of(loss), work, lambda start, r: visit(start + r[0], r[1])
        )
        if done < batch.size:
            super().visit_gradients(
                batch.take(done, batch.size), loss, names, lambda places, piece: visit(done + places, piece)
            )

    def outputs(self, batch: Batch) -> Tensor:
        rows = self._rows(batch, [], lambda sweep, *_: sweep.values.detach())
        return super().outputs(batch) if rows is None else rows

    def _terms(self, sweep: Sweep, places: Tensor, data: Any) -> tuple[Tensor, list[Term]]:
        outputs, spoilt = sweep.values.shape[1], rules.spoilt_samples(data[0])[:, None, None]
        columns = []
        for output in range(outputs):
            each = sweep.gradients(_unit(sweep, output), is_last=output + 1 == outputs)
            columns.append(
                [g.rank_one() or (None, torch.cat([rows for _, rows in g.formed()])) for g in each]
            )
        terms = []
        for same in zip(*columns):
            signals, inputs = (
                torch.stack([signal for _, signal in same], 1).masked_fill_(spoilt, math.nan),
                same[0][0],
            )
            terms.append(
                Term(signals[:, 0, :0], signals, 1.0) if inputs is None else Term(inputs, signals, 0.0)
            )
        return places, terms

    def kernel_terms(self, batch: Batch, names: list[str], pairing: Pairing) -> list[Term]:
        parts: list[tuple[Tensor, list[Term]]] = []
        if (
            self._sweeps(
                batch,
                names,
                self._output_of,
                self._terms,
                lambda start, r: parts.append((start + r[0], r[1])),
            )
            < batch.size
        ):
            return super().kernel_terms(batch, names, pairing)
        order = torch.cat([places for places, _ in parts]).argsort()
        joined = joined_terms([terms for _, terms in parts])
        terms = [Term(a[order], g[order], offset) for a, g, offset in joined if g.numel()]
        return [term.summed() for term in terms] if pairing == "summed" else terms

    def term_elements(self, names: list[str], outputs: int) -> int:
        if not self._term_elements and self.example.size and outputs <= _MOST_OUTPUTS:
            terms = self.kernel_terms(self.subject.batch(self.example.take(0, 1).x), names, "paired")
            self._term_elements = sum(term.inputs.numel() + term.signals.numel() for term in terms)
        return self._term_elements or super().term_elements(names, outputs)

    def pull_back(self, batch: Batch, names: list[str], weights: Tensor) -> Tensor:
        directions, count = weights.new_zeros(weights.shape[2], self.direction_size(names)), weights.shape[2]
        totals: list[tuple[int, Tensor]] = [(0, directions)]

        def work(sweep: Sweep, places: Tensor, data: Any) -> tuple[int, Tensor]:
            own, ones = weights[places + totals[0][0]], weights.new_ones(sweep.samples)
            ones = ones.masked_fill(rules.spoilt_samples(data[0]), math.nan)
            each = (sweep.gradients(own[:, :, c], is_last=c + 1 == count) for c in range(count))
            return sweep.samples, torch.stack(
                [torch.cat([g.weighted_sum(ones).flatten() for g in column]) for column in each]
            )

        def add(_: int, result: tuple[int, Tensor]) -> None:
            totals[0] = totals[0][0] + result[0], totals[0][1] + result[1]

        done = self._sweeps(batch, names, self._output_of, work, add)
        return totals[0][1] if done == batch.size else super().pull_back(batch, names, weights)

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
        sweep.bytes_per_sample += 4 * outputs * rows[0][0].nbytes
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
