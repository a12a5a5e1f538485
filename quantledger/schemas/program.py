"""An outside program that a stage runs."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated

from pydantic import AfterValidator, Field, StringConstraints

from quantledger.schemas.base import Model
from quantledger.schemas.patterns import checked_pattern

Argument = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
VariableName = Annotated[str, StringConstraints(pattern=r"^[^\x00=]+$")]
JSON_PATH = "$."


def _pattern_or_json_path(source: str) -> str:
    if not source.startswith(JSON_PATH) and re.compile(checked_pattern(source)).groups != 1:
        raise ValueError("give a pattern with one (group), or a JSON path such as $.loss")
    return source


MetricSource = Annotated[str, AfterValidator(_pattern_or_json_path)]
"""Where a figure stands in what a program prints."""


class Program(Model):
    """Its executable, and each argument or variable that names a file, enter the stage's key."""

    argv: list[Argument] = Field(min_length=1)
    env: dict[VariableName, Argument] = {}
    inherits: tuple[str, ...] = ()
    """Prefixes of the variables that it reads from our own environment. They enter the key too."""

    @property
    def on_path(self) -> str | None:
        """A bare name is looked up in PATH, and so belongs to the machine and not to the plan."""
        return None if "/" in self.argv[0] else self.argv[0]

    def possible_paths(self) -> Iterator[tuple[str, str]]:
        """Each thing that could name a file, under the role that it would have."""
        for index, argument in enumerate(self.argv):
            if argument and (index or not self.on_path):
                yield f"argv[{index}]", argument
                if value := argument.partition("=")[2]:
                    yield f"argv[{index}]=", value
        yield from ((f"env[{name}]", value) for name, value in self.env.items() if value)

    def __str__(self) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in self.env.items()), *self.argv])
