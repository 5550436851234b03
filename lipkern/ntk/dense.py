"""The kernel as one tensor."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lipkern import kernels, memory, paths
from lipkern.capture.rules import Selector
from lipkern.capture.subject import Subject
from lipkern.data import Batch, check_alike, checked_chunk_size
from lipkern.errors import one_of
from lipkern.kernels.network import Term
from lipkern.paths import FusedPath, Path
from lipkern.paths.path import Pairing

FORMS: dict[str, Pairing] = {
    "trace": "summed",
    "per_output": "separate",
    "full": "paired",
    "matrix": "paired",
}
_FACTOR_BYTES = 1 << 30  # of factors held at once; the Gram packs a copy of those it works on


def form_shape(form: str, rows: int, columns: int, outputs: int) -> tuple[int, ...]:
    if form == "matrix":
        return rows * outputs, columns * outputs
    return (rows, columns) + {"trace": (), "per_output": (outputs,), "full": (outputs, outputs)}[form]


def _in_form(form: str, matrices: Tensor, outputs: int) -> Tensor:
    """A view of what the Gram writes, [matrices, rows, columns], in the shape of `form`."""
    if form == "per_output":
        return matrices.permute(1, 2, 0)
    if form == "full":
        rows, columns = matrices.shape[1] // outputs, matrices.shape[2] // outputs
        return matrices.view(rows, outputs, columns, outputs).transpose(1, 2)
    return matrices[0]


def joined_terms(
    path: Path, batch: Batch, names: list[str], pairing: Pairing, chunk_size: int | None
) -> list[Term]:
    parts = [path.kernel_terms(chunk, names, pairing) for _, chunk in batch.chunks(chunk_size or batch.size)]
    if len(parts) == 1:
        return parts[0]
    return [
        Term(
            torch.cat([term.inputs for term in same]),
            torch.cat([term.signals for term in same]),
            same[0].offset,
        )
        for same in zip(*parts)
    ]


def _fill(
    result: Tensor, terms_of: Callable[[Batch], list[Term]], x1: Batch, x2: Batch | None, step: int
) -> None:
    """Writes the kernel in square tiles of `step` samples."""
    repeat = result.shape[1] // x1.size

    @functools.lru_cache(maxsize=2)
    def terms(batch: Batch, start: int) -> list[Term]:
        return terms_of(batch.take(start, start + step))

    for row in range(0, x1.size, step):
        left, rows = terms(x1, row), slice(row * repeat, (row + step) * repeat)
        for column in range(0, x2.size if x2 else row + 1, step):
            columns = slice(column * repeat, (column + step) * repeat)
            right = terms(x2 or x1, column) if x2 or column < row else None
            kernels.gram(left, right, repeat > 1, result[:, rows, columns])
            if right and not x2:
                result[:, columns, rows] = result[:, rows, columns].mT


def empirical_ntk(
    model: nn.Module,
    x1: Any,
    x2: Any = None,
    *,
    form: str = "trace",
    dtype: torch.dtype | None = None,
    output: Selector | None = None,
    parameters: Iterable[str] | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """The inner products of the outputs' parameter gradients, between N samples and M samples.

    Args:
        x1, x2: The samples. Without `x2` it is `x1`, and the kernel is exactly symmetric.
        form: With O outputs per sample, flattened: "trace" [N, M] sums over the outputs,
            "per_output" is [N, M, O], "full" [N, M, O, O], and "matrix" [N O, M O], sample-major.
        dtype: `torch.float64` computes a narrower model's kernel in double precision.
        output: Picks the tensor of interest from the model's raw output.
        parameters: The names of the parameters to keep.
        chunk_size: Samples through the model at a time.

    >>> empirical_ntk(nn.Linear(1, 1), torch.tensor([[1.0], [2.0]]))
    tensor([[2., 3.],
            [3., 5.]])
    """
    one_of("form", form, FORMS)
    subject = Subject(model, dtype)
    names, chunk_size = subject.trainable(parameters), checked_chunk_size(chunk_size)
    left, right = subject.batch(x1, name="x1"), None if x2 is None else subject.batch(x2, name="x2")
    path = paths.choose_deterministic(subject, left, output)
    outputs = path.count_outputs(left)
    if right and isinstance(path, FusedPath):
        check_alike(left, right)
    elif right and (others := path.count_outputs(right)) != outputs:
        raise ValueError(f"x2 must give as many outputs per sample as x1, {outputs}, got {others}")
    rows, columns, pairing = left.size, (right or left).size, FORMS[form]
    shape, kind = form_shape(form, rows, columns, outputs), subject.result_dtype
    memory.require_room(
        "the kernel", shape, kind, subject.device, "Pass fewer samples at a time, as x1 and x2."
    )
    repeat = outputs if pairing == "paired" else 1
    matrices = outputs if pairing == "separate" else 1
    result = torch.empty(matrices, rows * repeat, columns * repeat, dtype=kind, device=subject.device)
    if math.prod(shape):
        step = max(1, _FACTOR_BYTES // (2 * kind.itemsize * path.term_elements(names, outputs)))
        terms_of = functools.partial(joined_terms, path, names=names, pairing=pairing, chunk_size=chunk_size)
        _fill(result, terms_of, left, right, step)
    return _in_form(form, result, outputs)
