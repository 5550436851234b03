"""Keeps the caller's speed-for-accuracy settings out of lipkern's own torch operations."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from lipkern._base import internals

# Held while process-wide switches, or a model's attributes, differ from what the user set.
LOCK = threading.RLock()
# A forked child would inherit them so, with no thread left to restore them or to release the lock.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
_precise_blocks = 0  # open in all threads; the last to end restores the switches
_switches = contextlib.ExitStack()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(kind := device.type) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext()


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No autocast, and no TF32 or bfloat16 inside float32 products."""
    global _precise_blocks
    is_counted = False
    try:
        with LOCK:  # not held throughout, as a long `fit` would then stop all other threads, and every fork
            _precise_blocks, is_counted = _precise_blocks + 1, True
            for switch in internals.float32_switches(device.type):
                if (setting := switch.fp32_precision) in ("tf32", "bf16"):
                    _switches.callback(setattr, switch, "fp32_precision", setting)
                    switch.fp32_precision = "ieee"
        with without_autocast(device):
            yield
    finally:
        with LOCK:
            _precise_blocks -= is_counted
            if not _precise_blocks:
                _switches.close()


@contextlib.contextmanager
def plain_values(device: torch.device) -> Iterator[None]:
    """Full precision, and no autograd graph."""
    with full_precision(device), torch.no_grad():
        yield
