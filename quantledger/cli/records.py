"""Prints records: as a list, one in full, or as a file's lineage."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantledger.cli import terminal
from quantledger.gates.freshness import flatten
from quantledger.reports.text import Table, duration, size
from quantledger.schemas.record import Entry

if TYPE_CHECKING:
    from quantledger.pipeline.history import Descent

_VALUE_SHOWN = 160


def document(entry: Entry) -> dict[str, Any]:
    return entry.record.as_stored() | {"origin": entry.origin}


def log_table(entries: list[Entry]) -> Table:
    rows = []
    for entry in entries:
        record = entry.record
        took = duration(record.usage.wall_seconds) if record.usage else "-"
        origin = f'imported from "{entry.origin}"' if entry.origin else ""
        note = origin or (record.error or "").partition("\n")[0][:80]
        rows.append(
            [
                entry.label,
                record.started[:19],
                record.stage,
                record.kind,
                record.outcome,
                took,
                note,
            ]
        )
    return Table(["ID", "Started", "Stage", "Kind", "Outcome", "Time", ""], rows)


def show(entry: Entry, logs: Path) -> None:
    record = entry.record
    facts: dict[str, Any] = {
        "outcome": record.outcome,
        "error": record.error,
        "imported from": entry.origin,
        "started": record.started,
        "key": record.key,
        "hash": record.hash,
        "previous": record.previous,
    }
    if record.usage:
        facts |= {
            "time": duration(record.usage.wall_seconds),
            "peak memory": size(record.usage.peak_memory),
        }
    if (log := logs / f"{record.id}.log").exists():
        facts["log"] = terminal.near(log)
    _section(
        f"Record {entry.label}: {record.stage} ({record.kind}, version {record.version})", facts
    )
    for title, files in (("Inputs", record.inputs), ("Outputs", record.outputs)):
        _section(
            title,
            {
                role: f"sha256:{each.sha256}  {each.source or each.path}"
                for role, each in files.items()
            },
        )
    _section("Config", flatten(record.config))
    _section("Metrics", flatten(record.metrics))
    _section("Environment", flatten(record.environment.model_dump(mode="json")))


def _section(title: str, facts: dict[str, Any]) -> None:
    shown = {
        name: value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False)[:_VALUE_SHOWN]
        for name, value in facts.items()
        if value is not None
    }
    if shown:
        terminal.say(title)
        width = max(map(len, shown))
        for name, text in shown.items():
            terminal.say(f"  {name:{width}}  {text}")


def draw(lines: "list[Descent]", readers: list[Entry]) -> None:
    # Read upwards, a branch continues past a line if a later line has been seen at its depth.
    branches, continuing = [], set[int]()
    for line in reversed(lines):
        trunk = "".join("│  " if depth in continuing else "   " for depth in range(1, line.depth))
        fork = "├─ " if line.depth in continuing else "└─ "
        branches.append(trunk + fork if line.depth else "")
        continuing = {depth for depth in continuing if depth < line.depth} | {line.depth}
    for line, branch in zip(lines, reversed(branches), strict=True):
        role = f"{line.role}: " if line.role else ""
        origin = ""
        if line.made_by:
            origin = "  (see above)" if line.shown_above else f"  ← {_cite(line.made_by)}"
        where = line.artifact.source or line.artifact.path
        terminal.say(f"{branch}{role}{where}  sha256:{line.artifact.sha256[:12]}{origin}")
    for entry in readers:
        terminal.say(f"Read by {_cite(entry)}")


def _cite(entry: Entry) -> str:
    origin = f', imported from "{entry.origin}"' if entry.origin else ""
    return f"{entry.record.stage} ({entry.record.kind}, record {entry.label}{origin})"
