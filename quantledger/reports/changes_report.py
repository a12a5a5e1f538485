"""The differences between two receipts as tables, Markdown, JSON and CSV."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from quantledger.reports import exports, markdown, overview
from quantledger.reports.changes import Changes, numbers_of
from quantledger.reports.text import Table
from quantledger.schemas.listing import listed

TITLE = "Changes from receipt A to receipt B"
_TOPICS = {
    "input": "Inputs",
    "config": "Config",
    "environment": "Environment",
    "output": "Outputs",
    "gate": "Gates",
}
_NAMED = 4


def tables(found: Changes) -> Iterator[tuple[str, Table]]:
    sides = [[side, overview.outcome(p.verdicts), p.digest] for side, p in found.sides.items()]
    yield "Receipts", Table(["Receipt", "Verdict", "Digest"], sides)
    for topic, title in _TOPICS.items():
        # One machine runs most stages, so a change to it is shown once.
        rows = {
            (
                each.key if topic == "environment" else each.name,
                _text(each.before),
                _text(each.after),
            ): None
            for each in found.changes
            if each.topic == topic
        }
        yield title, Table([topic.capitalize(), "A", "B"], [list(row) for row in rows])
    figures = [
        [
            each.name + "".join(f" ({label})" for label in each.labels),
            *(side.shown() if side else "-" for side in (each.before, each.after)),
            "-" if (share := each.relative) is None else f"{share:+.1%}",
            listed(each.behind, _NAMED) or "-",
        ]
        for each in found.moved
        if each.is_headline
    ]
    yield "Figures", Table(["Figure", "A", "B", "Change", "What changed ahead of it"], figures)


def scope(found: Changes) -> str:
    hidden = sum(not each.is_headline for each in found.moved)
    rest = f" The JSON and CSV formats hold the {hidden} that are not shown." if hidden else ""
    return f"Figures that differ: {len(found.moved)}; the same: {found.unchanged}.{rest}"


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value[:19] if value.startswith("sha256:") else value
    return "-" if value is None else json.dumps(value, ensure_ascii=False)


def render_markdown(found: Changes) -> str:
    sections = [markdown.section(title, markdown.table(table)) for title, table in tables(found)]
    opening = [markdown.MARK, f"# {TITLE}", markdown.notes(found.caveats)]
    return markdown.join(*opening, *sections, scope(found)) + "\n"


def render_json(found: Changes) -> str:
    receipts = [
        {"receipt": predicate.digest, "verdict": overview.outcome(predicate.verdicts)}
        for predicate in found.sides.values()
    ]
    figures = [
        {"name": each.name, "before": numbers_of(each.before), "after": numbers_of(each.after)}
        | {"relative_change": each.relative, "behind": each.behind, "labels": each.labels}
        for each in found.moved
    ]
    return exports.as_json(
        {
            "receipts": receipts,
            "caveats": [asdict(each) for each in found.caveats],
            "changes": [asdict(each) for each in found.changes],
            "figures": figures,
            "unchanged_figures": found.unchanged,
        }
    )


def render_csv(found: Changes) -> str:
    blank: list[exports.Cell] = [None] * 3
    rows: list[list[exports.Cell]] = [
        ["verdict", *(overview.outcome(each.verdicts) for each in found.sides.values()), *blank],
    ]
    for caveat in found.caveats:
        rows.append([caveat.kind, *blank, None, caveat.text])
    for each in found.moved:
        values = [side.value if side else None for side in (each.before, each.after)]
        rows.append(
            [each.name, *values, each.relative, *map("; ".join, (each.behind, each.labels))]
        )
    return exports.as_csv(["A", "B", "relative change", "changed ahead of it", "labels"], rows)
