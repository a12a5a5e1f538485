"""A lock file: the protocol as it was pinned, and each time that it was."""

from typing import Literal

from pydantic import Field

from quantledger.schemas.base import JsonObject, Many, Model


class Freezing(Model):
    time: str
    reason: str | None
    """None the first time."""
    after_results: bool
    changes: list[str]


class Lock(Model):
    format: Literal[1]
    pins: JsonObject
    """By dotted key: settings, digests, revisions, code versions and the engine's identity."""
    commit: str | None
    committed: list[str]
    """The files whose exact bytes that commit was shown to hold."""
    history: Many[Freezing] = Field(min_length=1)


class Arm(Model):
    """How a plan stands to the frozen one that it extends."""

    original: str
    changes: list[str]
    """The keys in which it may differ. Each covers those below it, and may hold `*`."""
    lock: Lock
    """The original's."""
    reused: list[str]
    """The steps whose records are the original's: its whole baseline, or none of it."""
