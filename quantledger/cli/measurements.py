"""Prints what `kld`, `compare` and `disjoint` found."""

import json
from pathlib import Path
from typing import Any

from quantledger.cli import terminal
from quantledger.cli.single import Done
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.gguf_summary import Share
from quantledger.gates.audit import typed
from quantledger.gates.disjoint import UNKNOWN_CALIBRATION, describe
from quantledger.gates.divergence import divergence
from quantledger.gates.judge import judge
from quantledger.pipeline.single import SinglePlan
from quantledger.reports import results
from quantledger.reports.frontier import frontier
from quantledger.reports.text import Table, figure, size
from quantledger.schemas import kinds
from quantledger.schemas.gates import Check, Verdict
from quantledger.schemas.metrics import KldMetrics, OverlapMetrics, WorstTokens

_CONTEXT_SHOWN = 48
_WINDOWS_SHOWN = 20
_HOW_TO_DECLARE = "In a plan, an input can declare its `calibration`: files, or [] for none."


def show_logits(done: Done) -> None:
    if done.as_json:
        return terminal.emit(done.document())
    found = typed(KldMetrics, done.metrics, done.name).candidates[0]
    return terminal.say(
        f"Mean KLD {figure(found.mean_kld, form='.6g')} nats over {found.tokens:,} rows;"
        f" the top token is the same in {found.top1_agreement:.1%}."
    )


def show_divergence(done: Done, plan: SinglePlan, worst: int) -> None:
    verdict = next(verdict for verdict in judge(done.audit) if verdict.gate == "disjoint")
    if done.as_json:
        terminal.emit(_document(done, plan) | {"disjoint": verdict})
    else:
        terminal.figures(done.audit, in_full=True)
        if worst:
            _show_worst(done, worst)
        _show_disjoint(verdict)
    terminal.exit_by([verdict])


def show_comparison(done: Done, plan: SinglePlan, verdicts: list[Verdict], receipt: Path) -> None:
    verdict = next(verdict for verdict in verdicts if verdict.gate == "disjoint")
    document = _document(done, plan)
    for each in document["candidates"]:
        model = results.model_of(each["name"])
        tensors = read_tensors(done.run.output_path(model)).values()
        each["size"] = done.audit.artifacts[model].size
        each["bits_per_weight"] = Share.of(tensors).bits_per_weight
    listed = {each["name"]: each for each in document["candidates"]}
    best = frontier({name: (each["size"], each["mean_kld"]) for name, each in listed.items()})
    if done.as_json:
        terminal.emit(document | {"frontier": best, "disjoint": verdict, "receipt": receipt})
    else:
        found = divergence(done.audit, done.name)
        rows = [
            [
                results.labelled(done.audit, each.name),
                size(listed[each.name]["size"]),
                f"{listed[each.name]['bits_per_weight']:.2f}",
                figure(each.mean_kld, each.intervals.get("mean_kld")),
                figure(each.top1_agreement, form=".1%"),
                "yes" if each.name in best else "",
            ]
            for each in sorted(found.candidates, key=lambda each: listed[each.name]["size"])
        ]
        terminal.table(
            Table(["Model", "Size", "Bits/weight", "Mean KLD", "Same top token", "Frontier"], rows)
        )
        terminal.say(f"{results.scope(found)} On the frontier, no smaller file has a lower KLD.")
        _show_disjoint(verdict)
        terminal.say(f"Receipt  {receipt}")
    terminal.exit_by([verdict])


def _document(done: Done, plan: SinglePlan) -> dict[str, Any]:
    # Not the record's own, which has a clean subset even where the calibration is unknown.
    found = divergence(done.audit, done.name).model_dump(mode="json", exclude={"overlapping"})
    document = done.document() | found
    document["candidates"] = [
        each
        | {
            "path": plan.inputs[results.model_of(each["name"])]["path"],
            "labels": _labels(done, each["name"]),
        }
        for each in document["candidates"]
    ]
    return document


def _show_disjoint(verdict: Verdict) -> None:
    outcome = "unchecked" if verdict.outcome == "passed" and verdict.labels else verdict.outcome
    unknown = any(label.text == UNKNOWN_CALIBRATION for label in verdict.labels)
    details = [*verdict.reasons, _HOW_TO_DECLARE] if unknown else verdict.reasons
    terminal.checks([Check(name=verdict.gate, outcome=outcome, details=details)])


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


def show_overlap(done: Done, plan: SinglePlan) -> None:
    found, checks = {}, []
    for step in done.audit.protocol.steps:
        if step.kind != kinds.OVERLAP:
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
    if done.as_json:
        evaluations = [{"path": path} | overlap.model_dump() for path, overlap in found.items()]
        clean = not any(overlap.overlapping for overlap in found.values())
        terminal.emit({"disjoint": clean, "evaluations": evaluations})
    else:
        terminal.checks(checks)
    terminal.exit_by(checks)
