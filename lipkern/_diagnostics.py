"""What was built, and what will run."""

import importlib.metadata
import platform
from typing import Any

import numpy as np
import torch
from torch import nn

from lipkern import _paths as paths
from lipkern._capture.rules import LossFunction, check_loss
from lipkern._capture.subject import Subject
from lipkern._kernels import library
from lipkern._paths.path import Explanation


def explain(model: nn.Module, x: Any, y: Any = None, loss: LossFunction | None = None) -> Explanation:
    """How lipkern would compute with this model, data [N, ...] and loss: `.path`, `.backend` and `.reason`.

    >>> explain(nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)), torch.zeros(5, 2)).path
    'fused'
    """
    subject = Subject(model)
    batch = subject.batch(x, y)
    check_loss(loss, y)
    return paths.choose(subject, batch).explain(batch, loss)


def _backend_name(device: torch.device) -> str:
    backend = library.backend_on(device)
    return backend.name if backend else "torch"


def show_config() -> None:
    """Prints the versions, instruction set, threads and CUDA state.

    >>> show_config()  # doctest: +ELLIPSIS
    lipkern ...
    """
    native, usable = library.module, ", ".join(library.instruction_sets())
    cards = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    lines = {
        "lipkern": f"{importlib.metadata.version('lipkern')}, built with {native.compiler}",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, NumPy {np.__version__}",
        "CPU kernels": f"{_backend_name(torch.device('cpu'))} (usable here: {usable})",
        "threads": f"{torch.get_num_threads()} ({native.thread_pool})",
        "CUDA kernels": f"built with {native.cuda_build}" if native.cuda_build else "not built",
        "CUDA devices": "; ".join(
            f"{card} {torch.cuda.get_device_name(card)}, back end {_backend_name(card)}" for card in cards
        )
        or ("none found" if torch.version.cuda else "none: this torch has no CUDA support"),
    }
    print("\n".join(f"{label:13} {text}" for label, text in lines.items()))
