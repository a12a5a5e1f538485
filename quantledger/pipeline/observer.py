"""How a run tells its caller what is going on."""

from typing import Literal

from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

Action = Literal["ran", "reused", "restored", "failed", "skipped"]


class Observer:
    """Hears nothing. Override what you want to show."""

    def started(self, step: Step) -> None: ...

    def progressed(self, fraction: float) -> None: ...

    def beat(self) -> None:
        """About once a second while a child runs. Raising here ends it."""

    def printed(self, stream: int, data: bytes) -> None:
        """A command's own output."""

    def settled(self, step: Step, action: Action, record: Record | None) -> None: ...

    def note(self, text: str) -> None: ...
