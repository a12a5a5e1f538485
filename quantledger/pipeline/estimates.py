"""What a step is likely to cost, going by earlier records."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from quantledger.pipeline.survey import Survey
from quantledger.schemas import kinds
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Entry


@dataclass(frozen=True)
class Estimate:
    """Each is None if no record gives a basis."""

    seconds: float | None = None
    disk: int | None = None
    memory: int | None = None
    basis: str | None = None
    """The record that it comes from."""


def estimates(steps: Iterable[Step], survey: Survey) -> dict[str, Estimate]:
    """By name. From the last result of that stage, or else of another one of its kind."""
    last_result = survey.workspace.ledger.last_result

    @cache
    def of_kind(kind: str) -> Entry | None:
        planned = survey.plan.protocol.steps
        alike = (each.name for each in planned if each.kind == kind != kinds.COMMAND)
        return next(filter(None, map(last_result, alike)), None)

    return {step.name: _from(last_result(step.name) or of_kind(step.kind), step) for step in steps}


def _from(entry: Entry | None, step: Step) -> Estimate:
    if entry is None or entry.record.usage is None or entry.record.kind != step.kind:
        return Estimate()
    record = entry.record
    disk = sum(output.size for output in record.outputs.values())
    return Estimate(record.seconds, disk, entry.record.usage.peak_memory, entry.label)
