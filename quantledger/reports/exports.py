"""The reports for programs and spreadsheets: JSON and CSV."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from quantledger.gates.audit import Audit
from quantledger.reports import overview, results
from quantledger.reports.readings import Reading, costs, readings
from quantledger.reports.text import printable
from quantledger.schemas.receipt import AuditPredicate

JSON_MARK = '{\n  "generated_by": "quantledger report"'
CSV_MARK = '"quantledger figure",'

Cell = str | float | None


def as_json(document: dict[str, Any]) -> str:
    return json.dumps({"generated_by": "quantledger report"} | document, indent=2) + "\n"


def as_csv(columns: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    """The first cell of each row is a figure's name; `columns` heads the others."""
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_inert(cell) for cell in row] for row in [columns, *rows])
    return CSV_MARK + out.getvalue()


def _inert(cell: Cell) -> Cell:
    """Spreadsheets run text that starts like a formula, even in quotes."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


def numbers(reading: Reading) -> dict[str, float | None]:
    span = reading.interval
    low, high = (span.low, span.high) if span else (None, None)
    return {"value": reading.value, "low": low, "high": high}


def _figures(audit: Audit) -> Iterator[dict[str, Any]]:
    for each in [*readings(audit), *costs(audit)]:
        about = ("stage", "model", "baseline", "domain", "metric")
        yield (
            {"name": each.name}
            | numbers(each)
            | {"labels": list(each.labels)}
            | {key: getattr(each, key) or None for key in about}
            | {"record": audit.entries[each.stage].label}
        )


def render_json(predicate: AuditPredicate) -> str:
    audit = Audit.of_receipt(predicate)
    fresh = results.fresh_entries(audit)
    stages = [
        {"name": name, "kind": step.kind, "fresh": name in fresh}
        | {"record": fresh[name].record.hash if name in fresh else None}
        for name, step in audit.steps.items()
    ]
    return as_json(
        {
            "receipt": predicate.digest,
            "verdict": overview.outcome(predicate.verdicts),
            "caveats": [asdict(each) for each in overview.caveats(audit, predicate.verdicts)],
            "gates": [verdict.model_dump(mode="json") for verdict in predicate.verdicts],
            "release": predicate.protocol.release,
            "files": {
                name: each.model_dump(mode="json") for name, each in sorted(audit.artifacts.items())
            },
            "stages": stages,
            "figures": list(_figures(audit)),
        }
    )


def render_csv(predicate: AuditPredicate) -> str:
    audit = Audit.of_receipt(predicate)
    columns = ["value", "low", "high", "labels", "stage", "model", "baseline", "domain", "metric"]
    columns.append("record")
    rows: list[dict[str, Any]] = [
        {"name": "verdict", "value": overview.outcome(predicate.verdicts)},
        *(
            {"name": each.kind.lower(), "value": each.text}
            for each in overview.caveats(audit, predicate.verdicts)
        ),
        {"name": "receipt", "value": predicate.digest},
    ]
    for each in _figures(audit):
        value = "void" if each["value"] is None else each["value"]
        rows.append(each | {"value": value, "labels": "; ".join(each["labels"])})
    return as_csv(columns, ([row.get(key) for key in ["name", *columns]] for row in rows))
