"""What crosses the socket to and from the guardian, which imports this for annotations only."""

from typing import Literal, TypedDict

LimitName = Literal["max_memory", "min_available", "max_swap_out", "timeout"]


class Ceilings(TypedDict):
    max_memory: int
    min_available: int
    max_swap_out: int
    timeout: float


class Request(TypedDict):
    argv: list[bytes]
    cwd: bytes
    env: dict[bytes, bytes]
    mark: str
    """The name of an environment variable that only this tree has."""
    ceilings: Ceilings
    import_path: list[str]


class Breach(TypedDict):
    limit: LimitName
    measured: float
    allowed: float
    outside: bool


class Report(TypedDict):
    exit_status: int
    breach: Breach | None
    usage: dict[str, object]
    """The fields of `Usage`, apart from its limits."""
