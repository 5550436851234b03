"""What the features ask of a model."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lipkern._base import arithmetic
from lipkern._base.data import Batch
from lipkern._capture.rules import LossFunction
from lipkern._capture.subject import Subject
from lipkern._kernels.terms import Summand
from lipkern._kernels.uses import Gradients

# How a kernel treats several outputs: summed, one matrix for each, or every pair in one matrix.
Pairing = Literal["summed", "separate", "paired"]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How lipkern computes with a model.

    `path` is "fused", "factored" or "loop"; `backend` is "avx512", "avx2", "portable", "cuda" or "torch".
    """

    path: str
    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.path} path on {self.backend}: {self.reason}"


class Sums(NamedTuple):
    """Sums over the samples, for the names asked for."""

    gradients: list[Tensor]  # in the parameters' shapes
    norms: Tensor  # of the per-sample gradients, [names]
    loss: Tensor
    statistics: Tensor | None = None  # from the fused kernel, as it gives them


class Piece(NamedTuple):
    """The gradients of some samples, for the names asked for."""

    norms: Tensor  # [names, n]
    losses: Tensor
    # From factors [names or 1, n], and the samples to keep or None, to each parameter's sum.
    weighted_sums: Callable[[Tensor, Tensor | None], list[Tensor]]
    bytes: int  # about what it holds

    @staticmethod
    def of(gradients: list[Gradients], losses: Tensor, spoilt: Tensor, size: int) -> "Piece":
        def weighted_sums(factors: Tensor, kept: Tensor | None) -> list[Tensor]:
            rows = factors.masked_fill(spoilt, math.nan).expand(len(gradients), -1)
            return [each.weighted_sum(row, kept) for each, row in zip(gradients, rows)]

        with arithmetic.plain_values(losses.device):
            norms = torch.stack([each.norms() for each in gradients]).masked_fill_(spoilt, math.nan)
        return Piece(norms, losses, weighted_sums, size)


Visitor = Callable[[Tensor, Piece], None]  # takes the samples' places in the batch too


class Path(abc.ABC):
    """N is the number of samples in the batch given, O that of outputs, and D that of inputs."""

    subject: Subject

    @abc.abstractmethod
    def explain(self, batch: Batch, loss: LossFunction | None) -> Explanation: ...

    @abc.abstractmethod
    def refuse_random(self, batch: Batch) -> None: ...

    @abc.abstractmethod
    def default_chunk(self, batch: Batch) -> int:
        """How many samples at a time keep `gradient_norms` and `input_norms` in bounded memory."""

    @abc.abstractmethod
    def count_outputs(self, batch: Batch) -> int: ...

    @abc.abstractmethod
    def outputs(self, batch: Batch) -> Tensor:
        """[N, O]."""

    @abc.abstractmethod
    def visit_gradients(
        self, batch: Batch, loss: LossFunction | None, names: list[str], visit: Visitor
    ) -> None:
        """Visits pieces that together hold every sample once."""

    @abc.abstractmethod
    def gradient_norms(self, batch: Batch, loss: LossFunction | None, names: list[str]) -> list[Tensor]:
        """The norms [N] for each named parameter, and last for all of them together."""

    @abc.abstractmethod
    def gradient_sums(self, batch: Batch, loss: LossFunction | None, names: list[str]) -> Sums: ...

    @abc.abstractmethod
    def kernel_terms(self, batch: Batch, names: list[str], pairing: Pairing) -> list[Summand]:
        """At least one term; their Gram is the NTK."""

    def trace_pairing(self, pairs: int) -> Pairing:
        """The cheaper terms for a trace over so many pairs of samples. The Gram can sum separate ones."""
        return "summed"

    @abc.abstractmethod
    def term_elements(self, names: list[str], outputs: int) -> int:
        """About how many numbers `kernel_terms` gives per sample."""

    @abc.abstractmethod
    def direction_size(self, names: list[str]) -> int:
        """The length of a direction in parameter space, in the path's own layout."""

    @abc.abstractmethod
    def pull_back(self, batch: Batch, names: list[str], weights: Tensor) -> Tensor:
        """The directions J^T w [columns, size], for weights [N, O, columns] on the outputs."""

    @abc.abstractmethod
    def push_forward(self, batch: Batch, names: list[str], directions: Tensor) -> Tensor:
        """J d [N, O, columns], for directions from `pull_back`."""

    @abc.abstractmethod
    def frozen(self) -> "Path":
        """A path that no later change to the model affects."""

    @abc.abstractmethod
    def input_jacobians(self, batch: Batch) -> Tensor:
        """[N, O, D]."""

    @abc.abstractmethod
    def input_gradients(self, batch: Batch, weights: Tensor) -> Tensor:
        """J^T w [N, D], for weights [N, O] on the outputs."""

    @abc.abstractmethod
    def input_norms(
        self, batch: Batch, p: float, free: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The Jacobians' operator norms [N], the largest, and its index.

        With `free`, a list of indices, only those inputs count, and the samples agree in the others.
        """

    @abc.abstractmethod
    def in_float64(self) -> "Path": ...

    @property
    @abc.abstractmethod
    def is_true_derivative(self) -> bool:
        """Whether the Jacobians are known to be the function's derivatives, away from kinks."""

    @property
    @abc.abstractmethod
    def may_have_kinks(self) -> bool: ...
