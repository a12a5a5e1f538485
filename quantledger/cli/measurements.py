"""Prints what `kld` and `disjoint` found."""

import json

from quantledger.cli import terminal
from quantledger.cli.single import Done
from quantledger.gates.audit import typed
from quantledger.gates.disjoint import OVERLAP_KIND, UNKNOWN_CALIBRATION, describe
from quantledger.gates.judge import judge
from quantledger.pipeline.single import SinglePlan
from quantledger.reports import results
from quantledger.reports.text import Table, figure
from quantledger.schemas.gates import Check
from quantledger.schemas.metrics import KldMetrics, OverlapMetrics, WorstTokens

_CONTEXT_SHOWN = 48
_WINDOWS_SHOWN = 20


def show_logits(done: Done, as_json: bool) -> None:
    if as_json:
        return terminal.emit(done.document())
    found = typed(KldMetrics, done.audit.fresh_record(done.name).metrics, done.name).candidates[0]
    return terminal.say(
        f"Mean KLD {figure(found.mean_kld, form='.6g')} nats over {found.tokens:,} rows;"
        f" the top token is the same in {found.top1_agreement:.1%}."
    )


def show_divergence(done: Done, plan: SinglePlan, worst: int, as_json: bool) -> None:
    verdict = next(verdict for verdict in judge(done.audit) if verdict.gate == "disjoint")
    if as_json:
        document = done.document()
        document["candidates"] = [
            each
            | {
                "path": plan.inputs[results.model_of(each["name"])]["path"],
                "labels": _labels(done, each["name"]),
            }
            for each in document["candidates"]
        ]
        terminal.emit(document | {"disjoint": verdict})
    else:
        terminal.figures(done.audit, by_domain=True)
        if worst:
            _show_worst(done, worst)
        outcome = "unchecked" if verdict.outcome == "passed" and verdict.labels else verdict.outcome
        terminal.checks([Check(name=verdict.gate, outcome=outcome, details=verdict.reasons)])
    terminal.exit_by([verdict])


def _labels(done: Done, candidate: str) -> list[str]:
    return [UNKNOWN_CALIBRATION] if done.audit.lineage.unknown(results.model_of(candidate)) else []


def _show_worst(done: Done, count: int) -> None:
    found = WorstTokens.model_validate_json(done.run.output_path(done.name).read_bytes())
    rows = [
        [name, figure(token.kld, form=".3g"), f"{token.window}:{token.position}"]
        + [
            json.dumps(piece, ensure_ascii=False)
            for piece in (token.context[-_CONTEXT_SHOWN:], token.reference_top, token.candidate_top)
        ]
        for name, tokens in found.candidates.items()
        for token in tokens[:count]
        if token.kld > 0
    ]
    terminal.table(Table(["Worst tokens", "KLD", "Where", "After", "Reference", "Model"], rows))


def show_overlap(done: Done, plan: SinglePlan, as_json: bool) -> None:
    found, checks = {}, []
    for step in done.audit.protocol.steps:
        if step.kind != OVERLAP_KIND:
            continue
        overlap = typed(OverlapMetrics, done.audit.fresh_record(step.name).metrics, step.name)
        text = done.audit.steps[step.inputs["windows"].source].inputs["text"].source
        path, source = (
            plan.inputs[name]["path"] for name in (text, step.inputs["calibration"].source)
        )
        found[path] = overlap
        details = [describe(window, source) for window in overlap.overlapping[:_WINDOWS_SHOWN]]
        share = f"{len(overlap.overlapping)} of {overlap.windows} windows"
        count = f"{share} share a {overlap.n}-gram with {source}."
        checks.append(
            Check(name=path, outcome="failed" if details else "passed", details=[count, *details])
        )
    if as_json:
        evaluations = [{"path": path} | overlap.model_dump() for path, overlap in found.items()]
        clean = not any(overlap.overlapping for overlap in found.values())
        terminal.emit({"disjoint": clean, "evaluations": evaluations})
    else:
        terminal.checks(checks)
    terminal.exit_by(checks)
