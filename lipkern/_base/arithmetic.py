"""Keeps the caller's speed-for-accuracy settings out of lipkern's own torch operations."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from lipkern._base import internals

# Held while process-wide switches, or a model's attributes, differ from what the user set.
LOCK = threading.RLock()


@contextlib.contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        with torch.autocast(device.type, enabled=False):
            yield
    else:
        yield


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 inside float32 products."""
    with LOCK, without_autocast(device), contextlib.ExitStack() as restore:
        for switch in internals.float32_switches(device.type):
            if (setting := switch.fp32_precision) in ("tf32", "bf16"):
                restore.callback(setattr, switch, "fp32_precision", setting)
                switch.fp32_precision = "ieee"
        yield


@contextlib.contextmanager
def plain_values(device: torch.device) -> Iterator[None]:
    """Full precision, and no autograd graph."""
    with full_precision(device), torch.no_grad():
        yield
