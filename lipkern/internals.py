"""Every private or experimental torch name that lipkern relies on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

BatchNorm = nn.modules.batchnorm._BatchNorm
# One call for a list of tensors.
each_addcmul: Any = torch._foreach_addcmul
each_difference: Any = torch._foreach_sub


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    """Unlike `Module.children`, this keeps a module that appears twice."""
    return module._modules


def is_altered(module: nn.Module) -> bool:
    """Whether hooks, or a `forward` of its own, make the module do other than its class."""
    own = module.__dict__
    hooks = (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
    )
    return bool(hooks) or "forward" in own


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def version(tensor: Tensor) -> int:
    """Counts in-place changes to the tensor and its views."""
    return tensor._version


def is_reentrant_checkpoint(node: Any) -> bool:
    return type(node).__name__ == "CheckpointFunctionBackward"


def eager_stance() -> contextlib.AbstractContextManager[Any]:
    """Runs compiled modules uncompiled. Nothing is compiled until Dynamo, a slow import, is loaded."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else contextlib.nullcontext()
    )


def float32_switches(device_type: str) -> Iterator[Any]:
    """The objects whose `fp32_precision` lets float32 products round to TF32 or bfloat16."""
    backends: Any = torch.backends
    if device_type == "cuda":
        yield from (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    elif device_type == "cpu":
        yield from (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
