"""Keeps this user's other stages off the machine while one measures speed."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

INSIDE_A_STAGE = "QUANTLEDGER_INSIDE_STAGE"


@contextmanager
def turn(*, alone: bool, on_wait: Callable[[], None]) -> Iterator[None]:
    """Ordinary stages share the machine with each other. A timed one has it to itself."""
    if INSIDE_A_STAGE in os.environ:
        yield  # the stage that started this process holds the turn, and waits for us
        return
    path = Path(tempfile.gettempdir(), f"quantledger-{os.getuid()}.lock")
    mode = fcntl.LOCK_EX if alone else fcntl.LOCK_SH
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as lock:
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(lock, mode)
        yield
