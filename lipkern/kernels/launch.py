"""Checks an operator's tensors and turns them into addresses. No address crosses unchecked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lipkern.kernels import library
from lipkern.kernels.network import Function, Loss

_FUNCTIONS, _LOSSES = frozenset(map(int, Function)), frozenset(map(int, Loss))


class Launch:
    """One call of a kernel. It keeps the contiguous copies that it makes alive."""

    def __init__(self, like: Tensor, *, double_on_cuda: bool = False) -> None:
        if like is None:  # the dispatcher lets it through as an undefined tensor
            raise TypeError("expected a tensor, got None")
        backend = library.backend_for(like, double_on_cuda=double_on_cuda)
        if backend is None:
            raise TypeError(f"there is no native kernel for {like.dtype} on {like.device}")
        self.backend, self.dtype, self.device = backend, like.dtype, like.device
        self.precision = library.PRECISIONS[like.dtype]
        self.context = backend.context(self.device)
        self._held: list[Tensor] = []

    def check(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> None:
        if tensor.dtype is not (dtype or self.dtype):
            raise TypeError(f"{name} must have dtype {dtype or self.dtype}, got {tensor.dtype}")
        if tensor.device != self.device:
            raise ValueError(f"{name} must be on {self.device}, got {tensor.device}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be dense, got a sparse or nested tensor")
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        # Resizing a storage leaves its tensors' shapes as they were.
        if tensor.is_contiguous():
            extent = tensor.numel()
        else:
            extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride()))
        if (
            extent
            and (tensor.storage_offset() + extent) * tensor.itemsize > tensor.untyped_storage().nbytes()
        ):
            raise ValueError(f"{name} has a storage too small for its shape {shape}")

    def read(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> int:
        self.check(name, tensor, shape, dtype)
        tensor = tensor.contiguous()
        if tensor.data_ptr() % tensor.itemsize:
            tensor = tensor.clone()
        self._held.append(tensor)
        return tensor.data_ptr()


class SweepLaunch(Launch):
    """A launch on a chain of layers and a batch of samples."""

    def __init__(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        functions: Sequence[int],
        settings: Sequence[float],
    ) -> None:
        super().__init__(x)
        depth = len(weights)
        if not depth or len(biases) != depth or len(functions) != depth or len(settings) != 3 * depth:
            raise ValueError(
                "there must be at least one weight, with one bias, one function and three settings for each; "
                f"got {depth}, {len(biases)}, {len(functions)} and {len(settings)}"
            )
        if not _FUNCTIONS.issuperset(functions):
            raise ValueError(f"functions must lie in [0, {len(Function)}), got {functions}")
        shapes = [weight.shape for weight in weights]
        if x.ndim not in (2, 3) or any(len(shape) not in (2, 3) or 0 in shape for shape in shapes):
            raise ValueError(
                "x and each weight must have 2 or 3 axes, and no weight may be empty; "
                f"got {tuple(x.shape)} and {[tuple(shape) for shape in shapes]}"
            )
        self.runs = runs = tuple(shapes[0][:-2])  # () or (runs,)
        self.widths = widths = [shapes[0][-1], *(shape[-2] for shape in shapes)]
        self.samples = x.shape[-2]
        self.x = self.rows("x", x, (self.samples, widths[0]))
        self.chain = self.backend.module.Chain(
            self.precision,
            runs[0] if runs else 1,
            widths,
            [self.read("a weight", w, (*runs, o, i)) for w, i, o in zip(weights, widths, widths[1:])],
            [0 if b is None else self.read("a bias", b, (*runs, o)) for b, o in zip(biases, widths[1:])],
            functions,
            settings,
        )
        if not self.backend.kernels.fits(self.chain, self.context[1]):
            raise ValueError(
                f"a network of widths {widths} is too large for the fused {self.backend.name} kernels"
            )

    def rows(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> tuple[int, int]:
        """The address and run stride of data that the runs share, or that each has for itself."""
        if tensor.ndim == len(shape):
            return self.read(name, tensor, shape, dtype), 0
        return self.read(name, tensor, (*self.runs, *shape), dtype), tensor[0].numel()

    def objective(self, loss: int, target: Tensor | None, scale: float) -> tuple[int, float, tuple[int, int]]:
        if loss not in _LOSSES:
            raise ValueError(f"loss must lie in [0, {len(Loss)}), got {loss}")
        if loss == Loss.SUM:
            return loss, scale, (0, 0)
        if target is None:
            raise ValueError(f"the loss {Loss(loss).name} needs a target, got None")
        if loss == Loss.LABEL:
            return loss, scale, self.rows("target", target, (self.samples,), torch.int64)
        return loss, scale, self.rows("target", target, (self.samples, self.widths[-1]))

    def run(self, kernel: str, *arguments: Any) -> None:
        if self.samples:
            getattr(self.backend.kernels, kernel)(self.context, self.chain, self.samples, self.x, *arguments)
