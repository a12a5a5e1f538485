"""The tables of an audit's figures."""

from collections.abc import Iterator

from quantledger.gates.audit import Audit, NoEvidence, typed
from quantledger.gates.binding import SUMMARY_KIND
from quantledger.gates.disjoint import UNKNOWN_CALIBRATION
from quantledger.gates.evidence import EVIDENCE_KIND, IMPORTED
from quantledger.reports.text import Table, figure, size
from quantledger.schemas.metrics import KldMetrics


def divergences(audit: Audit) -> Iterator[tuple[str, KldMetrics]]:
    """Only fresh ones: a stale figure is about other files."""
    for step in audit.protocol.steps:
        if step.kind == SUMMARY_KIND:
            try:
                yield step.name, typed(KldMetrics, audit.fresh_record(step.name).metrics, step.name)
            except NoEvidence:
                continue


def model_of(candidate: str) -> str:
    """A candidate that was scored with other engine settings is called `model@label`."""
    return candidate.partition("@")[0]


def labelled(audit: Audit, candidate: str) -> str:
    unknown = audit.lineage.unknown(model_of(candidate))
    return f"{candidate} ({UNKNOWN_CALIBRATION})" if unknown else candidate


def candidates_table(audit: Audit, found: KldMetrics) -> Table:
    rows = []
    for each in found.candidates:
        artifact = audit.artifacts.get(model_of(each.name))
        rows.append(
            [
                labelled(audit, each.name),
                size(artifact.size) if artifact else "-",
                figure(each.mean_kld, each.intervals.get("mean_kld")),
                figure(each.perplexity),
                figure(each.top1_agreement, form=".1%"),
            ]
        )
    return Table(["Model", "Size", "Mean KLD", "Perplexity", "Same top token"], rows)


def pairs_table(audit: Audit, found: KldMetrics) -> Table:
    """Each later candidate against the first."""
    rows = []
    for pair in found.pairs:
        if pair.baseline == found.candidates[0].name and (kld := pair.metrics.get("mean_kld")):
            rows.append(
                [
                    f"{labelled(audit, pair.candidate)} against {labelled(audit, pair.baseline)}",
                    figure(kld.ratio, kld.ratio_interval, ".3g"),
                    figure(kld.difference, kld.difference_interval, ".3g"),
                    f"{kld.windows_won} of {kld.windows}",
                ]
            )
    return Table(["Pair", "KLD ratio", "KLD difference", "Windows won"], rows)


def domains_table(audit: Audit, found: KldMetrics) -> Table:
    domains = sorted({domain for each in found.candidates for domain in each.domains})
    rows = [
        [labelled(audit, each.name)]
        + [
            figure(part.mean_kld, part.intervals.get("mean_kld"))
            if (part := each.domains.get(domain))
            else "-"
            for domain in domains
        ]
        for each in found.candidates
    ]
    return Table(["Mean KLD by domain", *domains], rows if len(domains) > 1 else [])


def scope(found: KldMetrics) -> str:
    if not found.candidates:
        return ""
    first = found.candidates[0]
    sentences = [
        f"KL(reference ‖ model) in nats, over {first.tokens:,} tokens in {first.windows} windows."
    ]
    if first.reference_perplexity is not None:
        sentences.append(f"The reference's perplexity is {figure(first.reference_perplexity)}.")
    if first.intervals:
        return " ".join([*sentences, "Brackets hold 95% intervals, from resampling windows."])
    return " ".join([*sentences, f"No intervals: {first.why_no_intervals}."])


def other_figures_table(audit: Audit) -> Table:
    """What commands printed, and what evidence stages brought in."""
    rows = []
    for step in audit.protocol.steps:
        if step.kind in (EVIDENCE_KIND, "command") and not audit.causes[step.name]:
            source = IMPORTED if step.kind == EVIDENCE_KIND else "printed by its command"
            for name, value in sorted(audit.entries[step.name].record.metrics.items()):
                if value is None or isinstance(value, int | float):
                    shown = "void" if value is None else figure(value, form=".6g")
                    rows.append([f"{step.name}.{name}", shown, source])
    return Table(["Figure", "Value", "Source"], rows)
