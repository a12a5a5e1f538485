"""Prints results. Text from plans, models and receipts never reaches the terminal raw."""

import json
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from quantledger.cli.options import DEFAULT_PLAN
from quantledger.gates.audit import Audit
from quantledger.reports import results, speed
from quantledger.reports.text import Table, printable
from quantledger.schemas.gates import Cause, Check, Verdict, all_accepted

_MARKS = {
    "passed": ("✓", "green"),
    "failed": ("✗", "red"),
    "overridden": ("!", "yellow"),
    "unchecked": ("-", "yellow"),
}


def say(text: str = "", *, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


def mark(outcome: str, text: str, *, err: bool = False) -> None:
    symbol, colour = _MARKS[outcome]
    typer.echo(f"{typer.style(symbol, fg=colour)} {printable(text)}", err=err)


def complain(message: str) -> None:
    with suppress(OSError):  # the current folder may be what is missing
        message = message.replace(f"{Path.cwd()}/", "") if Path.cwd().name else message
    first, *rest = message.split("\n")
    mark("failed", first, err=True)
    for line in rest:
        say(line.expandtabs(), err=True)


def emit(document: Any) -> None:
    typer.echo(json.dumps(document, indent=2, default=_plain))


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value.model_dump(mode="json")


def near(path: Path) -> str:
    """From the current folder, if it lies within it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def table(content: Table) -> None:
    if not content.rows:
        return
    lines = [[printable(cell) for cell in row] for row in [content.header, *content.rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        typer.secho("  ".join(cells).rstrip(), bold=index == 0 or None)
    say()


def causes(found: Iterable[Cause]) -> None:
    for cause in found:
        mark("failed", f"{cause.stage} is stale: {cause.message}")
        if cause.kind not in ("attempt", "upstream"):
            say(f"    recorded  {_value(cause.recorded)}  {cause.path or ''}".rstrip())
            say(f"    now       {_value(cause.now)}")


def _value(value: object) -> str:
    if isinstance(value, str) and value.startswith("sha256:"):
        return f"{value[:23]}…"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def checks(found: Sequence[Check]) -> None:
    width = max((len(check.name) for check in found), default=0)
    for check in found:
        first, *rest = check.details or [""]
        mark(check.outcome, f"{check.name:{width}}  {first}")
        for detail in rest:
            say(f"  {'':{width}}  {detail}")


def how_to_run(plan: Path) -> str:
    return shlex.join(["quantledger", "run", *([] if plan == DEFAULT_PLAN else [str(plan)])])


def advise_run(plan: Path) -> None:
    say(f"  Run `{how_to_run(plan)}` to bring these up to date.")


def verdicts(found: Sequence[Verdict], plan: Path) -> None:
    stale = [cause for verdict in found for cause in verdict.causes]
    if stale:
        causes(stale)
        advise_run(plan)
        say()
    count = len({cause.stage for cause in stale})
    summary = Check(name="fresh", outcome="failed", details=[f"Stale stages: {count}."])
    checks([summary if verdict.causes else Check.of(verdict) for verdict in found])


def figures(audit: Audit, *, in_full: bool = False) -> None:
    for _, found in results.divergences(audit):
        table(results.candidates_table(audit, found))
        table(results.pairs_table(audit, found))
        if in_full:
            table(results.domains_table(audit, found))
            table(results.details_table(audit, found))
        say(results.scope(found))
        say()
    for _, tables, notes in speed.tables(audit):
        for each in tables if in_full else tables[:1]:
            table(each)
        say(notes)
        say()


def exit_by(found: Iterable[Verdict | Check]) -> None:
    if not all_accepted(found):
        raise typer.Exit(1)
