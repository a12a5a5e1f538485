"""The command reference. `python -m quantledger.cli.reference FILE` writes it."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from quantledger.cli.app import app
from quantledger.cli.help import examples_of
from quantledger.cli.options import RunOptions

_SHARED = [field.name for field in fields(RunOptions)]

_INTRODUCTION = """\
# Commands

<!-- Generated from the commands' own help by `make commands`. -->

`quantledger COMMAND --help` shows the same. Results go to standard output, and progress to standard
error. With `--json`, standard output holds one JSON document, for errors too.

| Exit status | Meaning |
|---|---|
| 0 | Done, and every check passed |
| 1 | A check said no: stale, mismatched, overlapping, void, or over a threshold |
| 2 | Bad input or usage |
| 3 | A stage failed, or the watchdog stopped it |
| 130 | Interrupted |

`quantledger --install-completion` sets up completion of commands, options and files in bash, zsh or
fish; `--show-completion` prints the script instead. In zsh, the first Tab in a new shell only
loads it."""


def render() -> str:
    root: Any = typer.main.get_command(app)
    sections = {title: dict(leaves(commands)) for title, commands in root.sections().items()}
    index = [
        f"| {title} | {', '.join(f'[{name}](#{_anchor(name)})' for name in commands)} |"
        for title, commands in sections.items()
    ]
    run = root.commands["run"]
    blocks = [
        _INTRODUCTION,
        "\n".join(["| For | Commands |", "|---|---|", *index]),
        "## Shared options",
        _table(run, [each for each in run.params if each.name in _SHARED]),
    ]
    for title, commands in sections.items():
        blocks.append(f"## {title}")
        for name, command in commands.items():
            blocks += _entry(name, command)
    return "\n\n".join(filter(None, blocks)) + "\n"


def leaves(commands: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Each command that does something, under its full name."""
    for command in commands:
        if hasattr(command, "commands"):
            for name, leaf in command.commands.items():
                yield f"{command.name} {name}", leaf
        else:
            yield command.name, command


def _anchor(name: str) -> str:
    return name.replace(" ", "-")


def _entry(name: str, command: Any) -> list[str]:
    shared = [f"`{each.opts[0]}`" for each in command.params if each.name in _SHARED]
    return [
        f"### {name}",
        " ".join(command.help.split()),
        "\n".join(["```sh", *examples_of(command), "```"]),
        _table(command, [each for each in command.params if each.name not in _SHARED]),
        f"Shared options: {', '.join(shared)}.",
    ]


def _table(command: Any, parameters: list[Any]) -> str:
    rows = []
    for parameter in parameters:
        spelling, meaning = parameter.get_help_record(typer.Context(command))
        is_argument = parameter.param_type_name == "argument"
        cells = f"`{parameter.metavar if is_argument else spelling}`", " ".join(meaning.split())
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows]) if rows else ""


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render(), encoding="utf-8")
