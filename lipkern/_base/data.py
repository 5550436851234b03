"""The user's data: nested tensors and arrays that share a first axis, read a chunk at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipkern._base.errors import whole_number

Array = Tensor | np.ndarray


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor or array in it. Mappings become dicts."""
    if isinstance(value, Array):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_arrays(function, item) for item in value))
    if isinstance(value, list | tuple):
        return type(value)(map_arrays(function, item) for item in value)
    if hasattr(value, "__array__") and np.ndim(value):  # a data frame, say
        return function(np.asarray(value))
    return value


def arrays_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, value)
    return found


def as_tensor(array: Array) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach() if array.requires_grad else array
    # Torch takes no negative strides, foreign byte order or read-only memory.
    native = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
    return torch.from_numpy(native.copy() if min(native.strides, default=0) < 0 else native)


def call_model(model: Callable[..., Any], x: Any) -> Any:
    if isinstance(x, Mapping):
        return model(**x)
    return model(*x) if isinstance(x, list | tuple) else model(x)


def _lengths(name: str, value: Any) -> list[int]:
    if type(value) is Tensor and value.layout is torch.strided and value.ndim and not value.is_nested:
        return [value.shape[0]]
    if isinstance(value, torch.utils.data.DataLoader | torch.utils.data.Dataset):
        raise TypeError(
            f"{name} must be a tensor, got a {type(value).__name__}. Call once for each batch, "
            "or join the batches with torch.cat: large inputs are processed in chunks."
        )
    arrays = arrays_in(value)
    for array in arrays:
        if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
            raise TypeError(f"{name} must hold numbers, got an array of dtype {array.dtype}")
        if isinstance(array, Tensor) and (array.layout is not torch.strided or array.is_nested):
            raise TypeError(f"{name} must be dense, got a sparse or nested tensor")
    lengths = [len(array) for array in arrays if array.ndim]
    if not lengths and (name != "y" or isinstance(value, list | tuple)):
        came = "a scalar" if arrays else f"a {type(value).__name__} with no tensor in it"
        raise TypeError(
            f"{name} must be or hold a tensor or NumPy array with a first axis of samples, got {came}"
        )
    return lengths


class Batch:
    """Inputs and targets, checked, and handed out on a model's device and in its dtype."""

    def __init__(self, x: Any, y: Any, device: torch.device, dtype: torch.dtype, name: str = "x") -> None:
        self.x, self.y, self.device, self.dtype, self.name = x, y, device, dtype, name
        lengths = _lengths(name, x)
        self.size = lengths[0]
        if len(set(lengths)) > 1:
            raise ValueError(f"the tensors in {name} must share a first axis, got lengths {lengths}")
        if y is not None and (others := set(_lengths("y", y)) - {self.size}):
            raise ValueError(f"y must have the length of {name}, {self.size} samples, got {others.pop()}")

    def take(self, start: int, stop: int) -> "Batch":
        """Samples [start, stop), not yet moved or converted."""
        if start == 0 and stop >= self.size:
            return self
        x, y = map_arrays(lambda array: array[start:stop] if array.ndim else array, (self.x, self.y))
        return Batch(x, y, self.device, self.dtype, self.name)

    def chunks(self, step: int) -> Iterator[tuple[slice, "Batch"]]:
        for start in range(0, self.size, step):
            yield slice(start, start + step), self.take(start, start + step)

    def inputs(self) -> Any:
        return self.x if self.is_ready(self.x) else map_arrays(self._convert, self.x)

    def targets(self) -> Any:
        return self.y if self.is_ready(self.y) else map_arrays(self._convert_target, self.y)

    def sample(self, index: int) -> tuple[Any, Any]:
        """Copies of one sample and its target, which the model may change. Zeros in an empty batch."""

        def copy(convert: Callable[[Array], Tensor], array: Array) -> Tensor:
            tensor = convert(array[index : index + 1] if array.ndim else array)
            if tensor.ndim and not self.size:
                tensor = tensor.new_zeros(1, *tensor.shape[1:])
            if getattr(array, "requires_grad", False):  # the model may differentiate by it
                tensor = tensor.clone().requires_grad_()
            return tensor.clone(memory_format=torch.contiguous_format)

        x = map_arrays(functools.partial(copy, self._convert), self.x)
        return x, map_arrays(functools.partial(copy, self._convert_target), self.y)

    def single_input(self) -> Array | None:
        """The one floating-point array that the model is given, if that is all it is given."""
        x = self.x
        if isinstance(x, Tensor):
            return x if x.is_floating_point() else None
        arrays = arrays_in(x)
        return arrays[0] if len(arrays) == 1 and as_tensor(arrays[0][:0]).is_floating_point() else None

    def sample_shape(self) -> tuple[int, ...] | None:
        """That of one sample of the single input."""
        return None if (single := self.single_input()) is None else tuple(single.shape[1:])

    def is_ready(self, value: Any) -> bool:
        """Whether it is a tensor that needs no conversion."""
        return (
            type(value) is Tensor
            and value.dtype is self.dtype
            and value.device == self.device
            and not value.requires_grad
        )

    def _convert(self, array: Array) -> Tensor:
        tensor = as_tensor(array)
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def _convert_target(self, array: Array) -> Tensor:
        tensor = self._convert(array)
        # NumPy labels are often narrower than the int64 that torch's losses insist on.
        return tensor.long() if tensor.dtype in (torch.int8, torch.int16, torch.int32) else tensor


def checked_chunk_size(chunk_size: Any) -> int | None:
    return None if chunk_size is None else whole_number("chunk_size", chunk_size, 1)


def check_alike(one: Batch, other: Batch) -> None:
    """Refuses two batches of single tensors whose samples differ in shape."""
    if (shape := one.sample_shape()) is not None and other.sample_shape() != shape:
        came = other.sample_shape() or "no floating-point tensor"
        raise ValueError(f"{other.name} must hold samples of shape {shape}, like {one.name}, got {came}")
