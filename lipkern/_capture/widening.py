"""Runs a model in a wider dtype than it was written for."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from lipkern._base.data import map_arrays
from lipkern._capture.subject import Subject


class _Widen(torch.overrides.TorchFunctionMode):
    """Casts the narrower tensors that a model makes or holds out of sight, such as `x.float()`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def widened(self, value: Any) -> Any:
        is_narrow = (
            isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < self.dtype.itemsize
        )
        return value.to(self.dtype) if is_narrow else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            return func(*args, **(kwargs or {}))
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            return args[0].to(self.dtype)
        args, kwargs = map_arrays(self.widened, (args, kwargs or {}))
        if func in (Tensor.to, Tensor.type):
            args = [self.dtype if arg is torch.float32 else arg for arg in args]
        if kwargs.get("dtype") is torch.float32:
            kwargs["dtype"] = self.dtype
        return self.widened(func(*args, **kwargs))


def widening(subject: Subject) -> contextlib.AbstractContextManager[Any]:
    return _Widen(subject.dtype) if subject.is_widened else contextlib.nullcontext()
