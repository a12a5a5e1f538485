"""How a gate names a figure: a stage, a dot, and a path in that stage's metrics."""

from collections.abc import Collection
from typing import Any

from quantledger.gates.audit import NoEvidence
from quantledger.schemas.explain import suggest
from quantledger.schemas.gates import CompleteGate, DisjointGate, Gate, ReleaseGate


def split_metric(metric: str, stages: Collection[str]) -> tuple[str, str]:
    """Into a stage's name, which may hold dots, and a path in its metrics."""
    stage = metric
    while "." in stage:
        stage = stage.rpartition(".")[0]
        if stage in stages:
            return stage, metric[len(stage) + 1 :]
    choices = [name for name in stages if "/" not in name]
    hint = suggest(stage, choices)
    raise NoEvidence(f'"{metric}" is not a stage\'s name, a dot and one of its metrics.{hint}')


def dig(value: Any, path: str) -> Any:
    """Follow dotted keys and list indices. None if the path leads nowhere."""
    if isinstance(value, dict) and path in value:
        return value[path]
    for part in path.split("."):
        if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            value = value.get(part) if isinstance(value, dict) else None
    return value


def stages_judged(gate: Gate, stages: Collection[str]) -> list[str]:
    """`stages` are all that the plan has."""
    if isinstance(gate, CompleteGate | ReleaseGate):
        return gate.evidence
    if isinstance(gate, DisjointGate):
        return []
    try:
        return [split_metric(gate.metric, stages)[0]]
    except NoEvidence:
        return []
