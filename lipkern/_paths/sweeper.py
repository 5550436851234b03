"""Runs a batch as sweeps of bounded memory, until one meets an obstacle."""

import contextlib
import functools
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lipkern._base import internals, memory
from lipkern._base.data import Batch, arrays_in, map_arrays
from lipkern._capture import guard
from lipkern._capture.layout import ChannelsLast
from lipkern._capture.recorder import Declined
from lipkern._capture.subject import Subject
from lipkern._capture.taps import Diverged, Sweep

Result = TypeVar("Result")
# Takes a sweep, its samples' places in the batch, and their data.
Work = Callable[[Sweep, Tensor, Any], Result]
_CHUNKS_PER_SWEEP = 24  # a sweep holds this many times what an MLP's chunk does
FEW_SAMPLES = 3  # so many go in one sweep, however large they are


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
        self._channels_last = subject.device.type == "cpu" and any(
            parameter.ndim == 4 for parameter in subject.parameters.values()
        )

    def _sweep(self, *arguments: Any) -> Sweep:
        if self._channels_last:
            try:
                return Sweep(ChannelsLast(), *arguments)
            except Exception:  # if the order in memory was not the cause, it comes again
                self._channels_last = False
        return Sweep(None, *arguments)

    def _groups(
        self, session: guard.Session, batch: Batch, names: list[str], function: Any, *, of_inputs: bool
    ) -> Iterator[tuple[Sweep, Tensor, Any]]:
        """Runs the batch in groups that read the same values."""
        pending: list[tuple[Tensor, list[Any]]] = [(torch.arange(batch.size, device=batch.device), [])]
        whole = batch.inputs(), batch.targets()
        while pending:
            places, expected = pending.pop()
            x, y = map_arrays(lambda tensor: tensor[places] if tensor.ndim else tensor, whole)  # noqa: B023
            for tensor in arrays_in(x) if of_inputs else ():
                tensor.requires_grad_(tensor.ndim > 0 and tensor.is_floating_point())
            try:
                yield self._sweep(session, names, function, x, y, expected), places, (x, y)
            except Diverged as split:
                if split.values.isnan().any():
                    raise Declined("it reads a NaN into Python") from None
                pending += [
                    (places[split.values == v], [*split.earlier, v.item()]) for v in split.values.unique()
                ]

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
        groups = functools.partial(self._groups, names=names, function=function, of_inputs=of_inputs)
        start = size = 0
        if batch.size > FEW_SAMPLES and not self.obstacle:
            with self._attempt() as session:  # one forward pass shows how much memory a sample takes
                size = next(groups(session, batch.take(0, 1)))[0].bytes_per_sample
        while start < batch.size and not self.obstacle:
            stop = min(batch.size, start + memory.samples_per_chunk(size // _CHUNKS_PER_SWEEP, batch.device))
            results = []
            with self._attempt() as session:
                for sweep, places, data in groups(session, batch.take(start, stop)):
                    results.append(work(sweep, start + places, data))
                    size = max(size, sweep.bytes_per_sample)
                    del sweep  # before the next is made
            if self.obstacle:
                break
            while results:
                use(results.pop())
            start = stop
        return start
