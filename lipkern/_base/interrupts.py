"""Keeps Ctrl-C from cutting a change to a model, or to torch's own state, in half."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_PATIENCE = 0.2  # seconds


@contextlib.contextmanager
def deferred(*, briefly: bool = False) -> Iterator[None]:
    """Holds back an interrupt until the block has ended.

    `briefly` is for a block that runs the user's code, and so may never end. One that outlasts the wait
    is nearly always inside that code, and not in the few lines that clean up after it.
    """
    main = threading.main_thread()
    if threading.current_thread() is not main or (before := signal.getsignal(signal.SIGINT)) is None:
        yield
        return
    timers: list[threading.Timer] = []
    is_held = False

    def hold(*_: Any) -> None:
        nonlocal is_held
        if briefly and is_held:
            is_held = False
            signal.signal(signal.SIGINT, before)
            signal.raise_signal(signal.SIGINT)
            return
        is_held = True
        if briefly:
            timers.append(threading.Timer(_PATIENCE, signal.pthread_kill, (main.ident, signal.SIGINT)))
            timers[-1].start()

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        briefly = False
        for timer in timers:
            timer.cancel()
            timer.join()
        signal.signal(signal.SIGINT, before)
        if is_held:
            signal.raise_signal(signal.SIGINT)
