"""A step whose work either the embedded engine or a program of the user's can do."""

from quantledger.schemas.outside import Outside
from quantledger.schemas.program import Program
from quantledger.schemas.protocol import Link
from quantledger.stages.base import Stage


class MayRunOutside(Stage):
    def outside(self) -> list[Outside]:
        """The programs that its config names."""
        return [value for _, value in self if isinstance(value, Outside)]

    @property
    def uses_engine(self) -> bool:  # type: ignore[override]
        return not self.outside()

    def programs(self) -> list[Program]:
        return [each.declared() for each in self.outside()]

    def links(self) -> dict[str, Link]:
        links = super().links()
        for index, each in enumerate(self.outside()):
            links |= each.links(f"program[{index}]")
        return links
