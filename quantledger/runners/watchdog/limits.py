"""What the limits are on this machine, and what to say when one is crossed."""

import time
from dataclasses import dataclass

from pydantic import ByteSize

from quantledger.runners.watchdog.guardian.messages import Breach, Ceilings, LimitName
from quantledger.runners.watchdog.guardian.system import Host
from quantledger.schemas.resources import Limits

MIB = 1 << 20
GIB = 1 << 30
HEADROOM_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Trip:
    limit: LimitName
    reason: str
    outside: bool
    """The pressure did not come from this tree, so a retry may succeed."""


def default_limits(limits: Limits) -> Limits:
    """Fill each None with its default for this machine or container. Time has no default."""
    return limits_for(Host().total, limits)


def limits_for(total: int, limits: Limits) -> Limits:
    # Only the total enters, so a stage that sizes its work by them does so alike on every run.
    defaults = Limits(
        max_memory=total - min(total // 6, 8 * GIB),
        min_available=min(total // 32, 512 * MIB),
        max_swap_out=max(total // 6, 2 * GIB),
        timeout=None,
    )
    return defaults.model_copy(update=limits.model_dump(exclude_none=True))


def ceilings(filled: Limits) -> Ceilings:
    assert filled.max_memory and filled.min_available is not None
    assert filled.max_swap_out is not None
    return Ceilings(
        max_memory=filled.max_memory,
        min_available=filled.min_available,
        max_swap_out=filled.max_swap_out,
        timeout=filled.timeout or float("inf"),
    )


def wait_for_headroom(limits: Limits, seconds: float) -> bool:
    """Wait until a child could start without tripping at once. False if that never came."""
    host = Host()
    floor = ceilings(limits_for(host.total, limits))["min_available"]
    # A child that starts just above the floor would cross it by loading its interpreter.
    wanted = floor + min(floor, 256 * MIB)
    deadline = time.monotonic() + seconds
    while wanted and (host.available() < wanted or host.critical()):
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        time.sleep(min(left, HEADROOM_POLL_SECONDS))
    return True


def explain(breach: Breach) -> Trip:
    limit, measured, allowed = breach["limit"], breach["measured"], breach["allowed"]
    if limit == "timeout":
        reason = f"It ran for {measured:.2f} s, past the time limit of {allowed:g} s"
    elif limit == "max_memory":
        reason = f"It used {_size(measured)} of memory, over the limit of {_size(allowed)}"
    elif limit == "max_swap_out":
        reason = f"The machine swapped out {_size(measured)}, over the limit of {_size(allowed)}"
    elif measured < allowed:
        reason = f"Available memory fell to {_size(measured)}, under the limit of {_size(allowed)}"
    else:
        reason = (
            f"The system reported critical memory pressure, with {_size(measured)} available "
            f"and a limit of {_size(allowed)}"
        )
    if breach["outside"]:
        reason += "; the pressure came from other programs"
    return Trip(limit, reason + ".", breach["outside"])


def _size(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ")
