"""Prints a model's story for `inspect`: how it was made, what was measured, and what was not."""

from typing import TYPE_CHECKING, Any

from quantledger.cli import records, terminal
from quantledger.gates.disjoint import UNKNOWN_CALIBRATION
from quantledger.reports.text import Table
from quantledger.schemas.record import Entry

if TYPE_CHECKING:
    from quantledger.pipeline.biography import Biography, Measurement


def document(found: "Biography") -> dict[str, Any]:
    lineage = [
        {"depth": line.depth, "role": line.role}
        | line.artifact.model_dump(include={"path", "sha256", "source"})
        | {"made_by": line.made_by and _cited(line.made_by)}
        for line in found.lineage
    ]
    measured = [
        {key: value for key, value in vars(each).items() if key != "entry"} | _cited(each.entry)
        for each in found.measured
    ]
    return {
        "lineage": lineage,
        "measured": measured,
        "not_measured": found.not_measured,
        "calibration_unknown": found.calibration_unknown,
    }


def _cited(entry: Entry) -> dict[str, Any]:
    return {"record": entry.label, "stage": entry.record.stage, "kind": entry.record.kind}


def show(found: "Biography") -> None:
    if not found.lineage:
        terminal.say(f"No record in {found.source} mentions these bytes.")
        return
    records.draw(found.lineage, [])
    if found.lineage[0].made_by is None:
        terminal.say(f"No record in {found.source} shows how it was made.")
    terminal.say()
    rows = [
        [
            each.aspect,
            ", ".join(f"{name} {value:.6g}" for name, value in each.figures.items()),
            each.against or "-",
            f"{each.entry.label} ({each.entry.record.stage})",
            f"on the equivalent {each.taken_on}" if each.taken_on else "",
        ]
        for each in found.measured
    ]
    terminal.table(Table(["Measured", "Figures", "Against", "Record", ""], rows))
    for each in found.measured:
        _show_overlaps(each, found.source)
    if found.calibration_unknown:
        terminal.mark("unchecked", f"Overlap cannot be ruled out: {UNKNOWN_CALIBRATION}.")
    if found.not_measured:
        terminal.say(f"Not measured: {', '.join(found.not_measured)}.")


def _show_overlaps(measurement: "Measurement", source: str) -> None:
    label = measurement.entry.label
    scored = f"Record {label} was scored on text that overlaps the calibration text"
    if measurement.overlaps:
        terminal.mark("failed", f"{scored} {', '.join(measurement.overlaps)}.")
    if measurement.possible_overlaps:
        terminal.mark(
            "overridden",
            f"{scored} {', '.join(measurement.possible_overlaps)}."
            f" Nothing in {source} says whether this model was calibrated on that.",
        )
