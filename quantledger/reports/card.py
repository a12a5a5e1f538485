"""A section for a Hugging Face model card, and the evaluation metadata for its front matter."""

from typing import Any

import yaml

from quantledger.gates.audit import Audit
from quantledger.reports import markdown, overview, results
from quantledger.reports.text import printable
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import CandidateFigures
from quantledger.schemas.receipt import AuditPredicate

BLANK = """\
---
# quantledger model-index
# /quantledger
---

<!-- quantledger card -->
<!-- /quantledger -->
"""
"""A card is these markers, filled. It can then be pasted into a larger one and kept up to date."""

_METRICS = {
    "mean_kld": ("kl_divergence", "Mean KL divergence from the reference, nats"),
    "perplexity": ("perplexity", "Perplexity"),
    "top1_agreement": ("top1_agreement", "Same top token as the reference"),
}


def section(predicate: AuditPredicate) -> str:
    parts = markdown.parts(predicate)
    figures = [body for name, body in parts.items() if name.startswith(("divergence ", "speed "))]
    return markdown.join(
        "## Evaluation",
        f"The audit **{overview.outcome(predicate.verdicts)}**.",
        parts["caveats"],
        *figures,
        *(parts[name] for name in ("other figures", "release", "gates")),
        "To check that these figures are about the files that you have:",
        "```\nquantledger verify RECEIPT --artifacts FOLDER\n```",
        markdown.escape(overview.colophon(predicate)),
    )


def model_index(predicate: AuditPredicate) -> str:
    """Of the release files alone. The hub shows it apart from the text, so names carry caveats."""
    audit = Audit.of_receipt(predicate)
    outcome = overview.outcome(predicate.verdicts)
    labels = [label for verdict in predicate.verdicts for label in verdict.labels]
    evaluations = []
    for stage, found in results.divergences(audit):
        metrics = []
        for each in found.candidates:
            model = results.model_of(each.name)
            if model in results.released(audit):
                notes = [each.name, *results.whose(found)]
                notes += dict.fromkeys(label.text for label in labels if label.subject == model)
                notes += [] if outcome == "passed" else [f"audit {outcome}"]
                metrics += _metrics(each, "; ".join(notes))
        if metrics:
            task = {"type": "text-generation"}
            evaluations.append(
                {"task": task, "dataset": _dataset(audit, stage), "metrics": metrics}
            )
    if not evaluations:
        return ""
    # The hub's own reader takes one model from a card, so each metric names its file instead.
    index = [{"name": printable(", ".join(overview.release_names(audit))), "results": evaluations}]
    return yaml.safe_dump({"model-index": index}, sort_keys=False, width=1 << 30).rstrip("\n")


def _metrics(found: CandidateFigures, about: str) -> list[dict[str, Any]]:
    return [
        {"type": kind, "name": printable(f"{name} ({about})"), "value": float(f"{value:.4g}")}
        for key, (kind, name) in _METRICS.items()
        if (value := getattr(found, key)) is not None
    ]


def _dataset(audit: Audit, stage: str) -> dict[str, str]:
    """The scored text, by its name in the plan and its digest."""
    producer = audit.lineage.producer
    scores = audit.lineage.makers(audit.steps[stage])
    windows = [name for step in scores for name in step.sources(Relation.WINDOWS)]
    texts = [producer[name].inputs.get("text") for name in windows if name in producer]
    name = next((link.source for link in texts if link), next(iter(windows), stage))
    revision = {"revision": audit.artifacts[name].sha256} if name in audit.artifacts else {}
    return {"name": printable(name), "type": "custom", "config": printable(stage)} | revision
