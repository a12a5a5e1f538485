"""Whether a second run of a receipt's stages agrees with the recorded one."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from quantledger.gates.audit import Audit
from quantledger.gates.freshness import flatten
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject, Model
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

Result = Literal["bit-identical", "within tolerance", "different"]

_HEADLINE = ("mean_kld", "perplexity", "top1_agreement")


class Reproduced(Model):
    stage: str
    result: Result
    detail: str
    environment: dict[str, JsonObject]
    """By name, the `recorded` and the `now` value of each thing that differs."""


def compare(recorded: Audit, again: Audit, tolerance: float) -> list[Reproduced]:
    """Other bytes count as within tolerance only if figures measured on them all are."""
    results: dict[str, Reproduced] = {}
    measured: dict[str, set[bool]] = {name: set() for name in recorded.steps}
    for step in reversed(recorded.protocol.steps):
        before = recorded.entries[step.name].record
        if again.causes[step.name]:
            detail = again.causes[step.name][0].message
            found = Reproduced(stage=step.name, result="different", detail=detail, environment={})
        else:
            found = _compare_step(
                step, before, again.entries[step.name].record, measured[step.name], tolerance
            )
        results[step.name] = found
        own = {found.result != "different"} if _measures(step) else set()
        for maker in recorded.lineage.makers(step):
            measured[maker.name] |= own | measured[step.name]
    return list(reversed(results.values()))


def _measures(step: Step) -> bool:
    return step.kind == kinds.KLD_SUMMARY or bool(step.sources(Relation.CANDIDATE))


def _compare_step(
    step: Step, before: Record, now: Record, measured: set[bool], tolerance: float
) -> Reproduced:
    digests = [
        {role: out.sha256 for role, out in record.outputs.items()} for record in (before, now)
    ]
    name, gap = max(_gaps(before, now), key=lambda pair: pair[1], default=("", 0.0))
    result: Result = "within tolerance"
    if digests[0] == digests[1] and before.metrics == now.metrics:
        result, detail = "bit-identical", ""
    elif digests[0] == digests[1] or _measures(step):
        result = result if gap <= tolerance else "different"
        detail = f"{name or 'no figure'} differs by {gap:.2%}; the tolerance is {tolerance:.2%}"
    elif measured and all(measured):
        detail = f"other bytes, but all figures measured after it are within {tolerance:.2%}"
    else:
        result, detail = "different", "its output has other bytes"
    old, new = (
        flatten(record.environment.model_dump(mode="json") | {"stage version": record.version})
        for record in (before, now)
    )
    changed = [key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key)]
    environment: dict[str, JsonObject] = {
        key: {"recorded": old.get(key), "now": new.get(key)} for key in changed
    }
    return Reproduced(stage=step.name, result=result, detail=detail, environment=environment)


def _gaps(before: Record, now: Record) -> Iterator[tuple[str, float]]:
    """The relative difference of each figure."""
    old, new = _figures(before), _figures(now)
    for name in old.keys() | new.keys():
        a, b = old.get(name), new.get(name)
        if a != b and isinstance(a, int | float) and isinstance(b, int | float):
            yield name, abs(a - b) / max(abs(a), abs(b))
        elif a != b:
            yield name, math.inf


def _figures(record: Record) -> dict[str, Any]:
    candidates = record.metrics.get("candidates")
    if not isinstance(candidates, list):
        return flatten(record.metrics)
    tables = [each for each in candidates if isinstance(each, dict)]
    return {f"{key} of {each.get('name')}": each.get(key) for each in tables for key in _HEADLINE}
