"""What every engine is asked for, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True)
class Demand:
    """What is the same for every request of a sweep."""

    max_tokens: int
    chat: bool
    context: int
    """Tokens of room for each stream."""
    streams: int
    """The most that are ever open at once."""
    threads: int
    timeout: float
    """For one run, and for one start of a server."""


@dataclass
class Stream:
    texts: list[str] = field(default_factory=list)
    """Of each event that held text."""
    times: list[float] = field(default_factory=list)
    """When each of those arrived, in seconds from the barrier's release."""
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    server_rate: float | None = None
    pieces: list[str] = field(default_factory=list)
    """The tokens that came with logprobs, if those were asked for."""
    fault: str | None = None
    """Why it failed. It is public, so it quotes nothing that the server said."""


@dataclass(frozen=True)
class Burst:
    """The streams of one run."""

    streams: list[Stream]
    wall_seconds: float
    client_cpu_seconds: float | None
    engine_cpu_seconds: float | None
    timed_out: bool = False


class TokenCounter(Protocol):
    """A tokenizer, as far as a sweep needs one."""

    @property
    def added(self) -> int:
        """How many tokens, such as BOS, the engine adds to a prompt."""

    def count(self, text: str) -> int: ...


class Engine(Protocol):
    version: str | None
    counter: TokenCounter | None
    """Usable while the engine runs."""

    def weights(self) -> list[Path]:
        """The files that `start` will read."""

    def start(self) -> None:
        """Return once the model is loaded."""

    def stop(self) -> None: ...

    def run(self, prompts: Sequence[str], *, logprobs: bool = False) -> Burst: ...

    def mishaps(self) -> list[str]:
        """What went wrong inside the engine since the last call, and what is still wrong."""
