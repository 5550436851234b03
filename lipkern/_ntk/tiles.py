"""Builds a dense kernel from a path's terms, at once or tile by tile."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from lipkern import _kernels as kernels
from lipkern._base import memory
from lipkern._base.data import Batch
from lipkern._base.progress import shown
from lipkern._kernels.terms import Summand, alike, joined
from lipkern._paths import Path
from lipkern._paths.path import Pairing

FORMS: dict[str, Pairing] = {
    "trace": "summed",
    "per_output": "separate",
    "full": "paired",
    "matrix": "paired",
}


def form_shape(form: str, rows: int, columns: int, outputs: int) -> tuple[int, ...]:
    if form == "matrix":
        return rows * outputs, columns * outputs
    return (rows, columns) + {"trace": (), "per_output": (outputs,), "full": (outputs, outputs)}[form]


class Kernel(NamedTuple):
    """A model's NTK, not yet evaluated on any samples."""

    path: Path
    names: list[str]
    outputs: int
    chunk_size: int | None
    other: "Kernel | None" = None  # of a second model, for the columns, with the same parameters in order

    @property
    def bytes_per_sample(self) -> int:
        own = self.path.subject.result_dtype.itemsize * self.path.term_elements(self.names, self.outputs)
        return max(own, self.other.bytes_per_sample) if self.other else own

    def require_room_for(self, samples: int) -> None:
        held, remedy = (samples, self.bytes_per_sample), "Pick fewer with output= or parameters=."
        memory.require_room("the gradients' factors", held, torch.uint8, self.path.subject.device, remedy)

    def terms(self, batch: Batch, pairing: Pairing) -> list[Summand]:
        chunks = batch.chunks(self.chunk_size or batch.size)
        return joined([self.path.kernel_terms(chunk, self.names, pairing) for _, chunk in chunks])

    def right_terms(self, batch: Batch, pairing: Pairing) -> list[Summand]:
        return (self.other or self).terms(batch, pairing)

    def dense(
        self, x1: Batch, x2: Batch | None, form: str, out: Tensor | None = None, progress: bool = False
    ) -> Tensor:
        """Without `x2` it is exactly symmetric."""
        rows, columns, pairing = x1.size, (x2 or x1).size, FORMS[form]
        if not self.names:
            return (_in_form(form, self._empty(rows, columns, pairing)) if out is None else out).zero_()
        step = max(1, memory.FACTOR_BYTES // (2 * self.bytes_per_sample))
        if step == 1:  # tiles cannot split a sample
            self.require_room_for(2)
        if out is None:
            blocks = self._empty(rows, columns, pairing)
            if blocks.numel() and max(rows, columns) <= step:
                pairing = self.path.trace_pairing(rows * columns) if form == "trace" else pairing
                self._gram(self.terms(x1, pairing), self.right_terms(x2, pairing) if x2 else None, blocks)
                return _in_form(form, blocks)
            out = _in_form(form, blocks)
        per_pair = out.itemsize * math.prod(form_shape(form, 1, 1, self.outputs))
        side = math.isqrt(memory.samples_per_chunk(per_pair, x1.device))
        self._fill(_as_blocks(form, out, self.outputs), x1, x2, pairing, min(step, side), progress)
        return out

    def _empty(self, rows: int, columns: int, pairing: Pairing) -> Tensor:
        """[matrices, rows, outputs, columns, outputs], with 1 on the axes that the pairing lacks."""
        matrices, repeat = (self.outputs if pairing == kind else 1 for kind in ("separate", "paired"))
        subject = self.path.subject
        return torch.empty(
            matrices, rows, repeat, columns, repeat, dtype=subject.result_dtype, device=subject.device
        )

    @staticmethod
    def _gram(left: list[Summand], right: list[Summand] | None, blocks: Tensor) -> None:
        if right:
            left, right = alike(left, right)
        matrices, rows, repeat, columns, _ = blocks.shape
        kernels.gram(left, right, repeat > 1, blocks.view(matrices, rows * repeat, columns * repeat))

    def _fill(
        self, blocks: Tensor, x1: Batch, x2: Batch | None, pairing: Pairing, step: int, progress: bool
    ) -> None:
        @functools.lru_cache(maxsize=max(2, memory.FACTOR_BYTES // (step * self.bytes_per_sample)))
        def terms(batch: Batch, start: int) -> list[Summand]:
            return (self.terms if batch is x1 else self.right_terms)(batch.take(start, start + step), pairing)

        corners = [(i, j) for i in range(0, x1.size, step) for j in range(0, x2.size if x2 else i + 1, step)]
        for i, j in shown(corners, "tiles", progress):
            place = blocks[:, i : i + step, :, j : j + step]
            tile = self._empty(place.shape[1], place.shape[3], pairing)
            self._gram(terms(x1, i), terms(x2 or x1, j) if x2 or j < i else None, tile)
            place.copy_(tile)
            if not x2 and j < i:
                blocks[:, j : j + step, :, i : i + step] = tile.permute(0, 3, 4, 1, 2)


def _in_form(form: str, blocks: Tensor) -> Tensor:
    if form == "per_output":
        return blocks[:, :, 0, :, 0].permute(1, 2, 0)
    _, rows, repeat, columns, _ = blocks.shape
    return blocks[0].transpose(1, 2) if form == "full" else blocks.view(rows * repeat, columns * repeat)


def _as_blocks(form: str, kernel: Tensor, outputs: int) -> Tensor:
    """The view that undoes `_in_form`."""
    if form == "per_output":
        return kernel.permute(2, 0, 1)[:, :, None, :, None]
    if form == "full":
        return kernel.transpose(1, 2)[None]
    repeat = outputs if form == "matrix" else 1
    return kernel.view(1, len(kernel) // repeat, repeat, kernel.shape[1] // repeat, repeat)
