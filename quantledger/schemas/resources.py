"""What a child process may use, and what it did use."""

from pydantic import Field

from quantledger.schemas.base import Many, Model


class Limits(Model):
    """Bytes and seconds. The watchdog fills each None with its default for this machine."""

    max_memory: int | None = Field(None, gt=0)
    min_available: int | None = Field(None, ge=0)
    max_swap_out: int | None = Field(None, ge=0)
    timeout: float | None = Field(None, gt=0)


class Moment(Model):
    """The worst readings, in bytes, between the moment before and this one."""

    seconds: float
    memory: int
    mapped: int
    available: int


class Usage(Model):
    wall_seconds: float
    cpu_seconds: float
    peak_memory: int
    """The process tree's own bytes, without mapped files that can be evicted."""
    swapped_out: int
    """By the whole machine while the tree ran: no system tells who caused a swap-out."""
    limits: Limits
    """As they were applied, with defaults filled in."""
    peak_mapped: int = 0
    """Bytes of mapped files, such as weights, that were in memory at once."""
    peak_resident: int = 0
    """Own and mapped bytes together, as `top` shows them."""
    timeline: Many[Moment] = Field(default_factory=list)
