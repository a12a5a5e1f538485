"""How `--help` shows commands and their examples."""

from itertools import groupby
from typing import Any

from typer.core import TyperGroup

_KEEP_LINES = "\b"


def examples(*command_lines: str) -> str:
    """The end of a command's help. Each also stands in docs/commands.md, where a test runs it."""
    lines = (f"  quantledger {line}" for line in command_lines)
    return "\n".join([_KEEP_LINES, "Examples:", *lines])


def examples_of(command: Any) -> list[str]:
    return [line.strip() for line in (command.epilog or "").splitlines()[2:]]


class SectionedGroup(TyperGroup):
    """Lists commands under their titles, each with its whole summary.

    typer does that only through rich, which takes longer to import than all of `--help` may.
    """

    def sections(self) -> dict[str, list[Any]]:
        commands: list[Any] = list(self.commands.values())
        titled = groupby(commands, lambda command: command.rich_help_panel or "Commands")
        return {title: list(members) for title, members in titled}

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, commands in self.sections().items():
            with formatter.section(title):
                formatter.write_dl([(each.name.ljust(width), summary(each)) for each in commands])


def summary(command: Any) -> str:
    first_paragraph: str = command.help.partition("\n\n")[0]
    return first_paragraph
