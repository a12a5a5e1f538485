"""What a step is likely to cost, going by earlier records."""

from dataclasses import dataclass

from quantledger.pipeline.survey import Survey
from quantledger.schemas import kinds
from quantledger.schemas.protocol import Step


@dataclass(frozen=True)
class Estimate:
    """Each is None if no record gives a basis."""

    seconds: float | None = None
    disk: int | None = None
    memory: int | None = None
    basis: str | None = None
    """The record that it comes from."""


def estimate(step: Step, survey: Survey) -> Estimate:
    """From the last result of this stage, or else of another one of its kind."""
    ledger = survey.workspace.ledger
    steps = survey.plan.protocol.steps
    alike = [each.name for each in steps if each.kind == step.kind != kinds.COMMAND]
    entry = next(filter(None, map(ledger.last_result, [step.name, *alike])), None)
    if entry is None or entry.record.usage is None or entry.record.kind != step.kind:
        return Estimate()
    record = entry.record
    disk = sum(output.size for output in record.outputs.values())
    return Estimate(record.seconds, disk, entry.record.usage.peak_memory, entry.label)
