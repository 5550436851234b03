"""Runs a batch as sweeps of bounded memory, until one meets an obstacle."""

import contextlib
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lipkern._base import internals, memory
from lipkern._base.data import Batch, arrays_in, map_arrays
from lipkern._capture import guard
from lipkern._capture.recorder import Declined
from lipkern._capture.subject import Subject
from lipkern._capture.taps import Diverged, Sweep

Result = TypeVar("Result")
Work = Callable[
    [Sweep, Tensor, Any], Result
]  # takes a sweep, its samples' places in the batch, and their data
_CHUNKS_PER_SWEEP = 24  # a sweep holds this many times what an MLP's chunk does
FIRST_SAMPLES = 2  # they show how much memory a sample takes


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


class Sweeper:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.obstacle = _obstacle(subject)  # why the model needs the loop, once that is known

    def _groups(
        self,
        session: guard.Session,
        batch: Batch,
        start: int,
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
            results.append(work(sweep, start + places, (x, y)))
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

    def run(
        self,
        batch: Batch,
        names: list[str],
        function: Any,
        work: Work[Result],
        use: Callable[[Result], Any],
        *,
        of_inputs: bool = False,
    ) -> int:
        """Calls `use` on the result of each group's work. Returns the samples done before an obstacle."""
        start, step = 0, batch.size if batch.size <= FIRST_SAMPLES + 1 else FIRST_SAMPLES
        while start < batch.size and not self.obstacle:
            with self._attempt() as session:
                results, size = self._groups(
                    session,
                    batch.take(start, start + step),
                    start,
                    names,
                    function,
                    work,
                    of_inputs=of_inputs,
                )
            if self.obstacle:
                break
            while results:
                use(results.pop())
            start, step = (
                min(batch.size, start + step),
                memory.samples_per_chunk(size // _CHUNKS_PER_SWEEP, batch.device),
            )
        return start
