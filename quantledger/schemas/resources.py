"""What a child process may use, and what it did use."""

from pydantic import Field

from quantledger.schemas.base import Model


class Limits(Model):
    """Bytes and seconds. The watchdog fills each None with its default for this machine."""

    max_memory: int | None = Field(None, gt=0)
    min_available: int | None = Field(None, ge=0)
    max_swap_out: int | None = Field(None, ge=0)
    timeout: float | None = Field(None, gt=0)


class Usage(Model):
    wall_seconds: float
    cpu_seconds: float
    peak_memory: int
    """The process tree's own bytes, without mapped files that can be evicted."""
    swapped_out: int
    limits: Limits
    """As they were applied, with defaults filled in."""
