"""Judges every gate of an audit. Missing evidence fails, and so does a gate that saw nothing."""

from collections.abc import Callable
from functools import partial

from quantledger.gates import binding, evidence, figures, frozen
from quantledger.gates.audit import Audit, Finding, NoEvidence
from quantledger.gates.disjoint import disjoint
from quantledger.gates.metric_paths import stages_judged
from quantledger.schemas.gates import (
    CompleteGate,
    DisjointGate,
    Gate,
    ImprovesGate,
    NoRegressionGate,
    ReleaseGate,
    ThresholdGate,
    Verdict,
)

UNCONDITIONAL = ("fresh", "bound", "frozen", "matched")
"""No plan can declare, configure or override these."""


def judge(audit: Audit) -> list[Verdict]:
    verdicts = [
        _verdict("fresh", partial(binding.fresh, audit), None),
        _verdict("bound", partial(binding.bound, audit), None),
    ]
    if lock := audit.protocol.lock:
        verdicts.append(_verdict("frozen", partial(frozen.frozen, audit, lock), None))
    if arm := audit.protocol.arm:
        verdicts.append(_verdict("matched", partial(frozen.matched, audit, arm), None))
    declared = dict(audit.protocol.gates)
    options = declared.pop("disjoint", None)
    gates: list[tuple[str, Gate]] = [
        ("disjoint", options if isinstance(options, DisjointGate) else DisjointGate()),
        # Release gates go last, since they ask whether another gate was overridden.
        *sorted(declared.items(), key=lambda item: (item[1].kind == "release", item[0])),
    ]
    overridden: set[str] = set()
    for name, gate in gates:
        verdict = _verdict(name, partial(_check, audit, gate, overridden), gate.override)
        if verdict.outcome == "overridden":
            overridden.update(stages_judged(gate, audit.steps))
        verdicts.append(verdict)
    return verdicts


def _check(audit: Audit, gate: Gate, overridden: set[str]) -> Finding:
    match gate:
        case DisjointGate():
            return disjoint(audit, gate)
        case ThresholdGate():
            return figures.threshold(audit, gate)
        case ImprovesGate():
            return figures.improves(audit, gate)
        case NoRegressionGate():
            return figures.no_regression(audit, gate)
        case CompleteGate():
            return evidence.complete(audit, gate)
        case ReleaseGate():
            return evidence.release(audit, gate, overridden)


def _verdict(name: str, check: Callable[[], Finding], override: str | None) -> Verdict:
    try:
        finding = check()
    except NoEvidence as lack:
        finding = Finding(faults=[str(lack)])
    faults = finding.faults or ([] if finding.seen else ["There is nothing to judge."])
    return Verdict(
        gate=name,
        outcome="passed" if not faults else "overridden" if override else "failed",
        reasons=list(dict.fromkeys(faults or finding.seen)),
        override=override if faults else None,
        labels=list({(label.subject, label.text): label for label in finding.labels}.values()),
        causes=finding.causes,
    )
