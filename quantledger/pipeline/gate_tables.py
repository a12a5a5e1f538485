"""Catches a gate that names something that the plan does not have."""

from collections.abc import Iterator, Mapping

from quantledger.errors import BadInput
from quantledger.gates.audit import NoEvidence
from quantledger.gates.judge import UNCONDITIONAL
from quantledger.gates.metric_paths import split_metric
from quantledger.ledger.redact import Redactor
from quantledger.schemas import kinds
from quantledger.schemas.explain import suggest
from quantledger.schemas.gates import CompleteGate, DisjointGate, Gate, ReleaseGate
from quantledger.schemas.protocol import Step


def checked_gates(
    written: Mapping[str, Gate], steps: list[Step], redactor: Redactor
) -> dict[str, Gate]:
    by_name = {step.name: step for step in steps}
    gates = {}
    for name, gate in written.items():
        if name in UNCONDITIONAL or (name == "disjoint") != isinstance(gate, DisjointGate):
            raise BadInput(
                f"gates.{name}: fresh, bound, frozen and matched take no options,"
                " and those of disjoint"
                " go under [gates.disjoint]."
            )
        if complaint := next(_gate_mistakes(gate, by_name), None):
            raise BadInput(f"gates.{name}: {complaint}")
        reason = gate.override and redactor.text(gate.override)
        gates[name] = gate.model_copy(update={"override": reason})
    return gates


def _gate_mistakes(gate: Gate, steps: Mapping[str, Step]) -> Iterator[str]:
    if isinstance(gate, CompleteGate | ReleaseGate):
        for name in gate.evidence:
            if name not in steps:
                yield f'no stage is called "{name}".{suggest(name, steps)}'
    elif not isinstance(gate, DisjointGate):
        try:
            step = steps[split_metric(gate.metric, steps)[0]]
        except NoEvidence as lack:
            yield str(lack)
            return
        measured = step.config.get("names") if step.kind == kinds.KLD_SUMMARY else None
        for model in (gate.candidate, getattr(gate, "baseline", None)):
            if model and isinstance(measured, list) and model not in measured:
                hint = suggest(model, map(str, measured))
                yield f'"{step.name}" has no candidate "{model}".{hint}'
