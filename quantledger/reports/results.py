"""The tables of an audit's figures."""

from collections.abc import Iterator
from contextlib import suppress

from quantledger.gates.audit import Audit, Metrics, NoEvidence
from quantledger.gates.disjoint import UNKNOWN_CALIBRATION
from quantledger.gates.divergence import Divergence, divergence
from quantledger.gates.divergence import model_of as model_of
from quantledger.reports.frontier import frontier
from quantledger.reports.text import Table, figure, size
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import CandidateFigures, Figures, KldMetrics, Pair
from quantledger.schemas.record import Entry
from quantledger.schemas.speed import SweepMetrics

OVERLAPS = "text overlaps calibration"


def fresh_entries(audit: Audit) -> dict[str, Entry]:
    """All that a report takes figures from: a stale figure is about other files."""
    return {name: audit.entries[name] for name in audit.steps if not audit.causes[name]}


def fresh_metrics(audit: Audit, kind: str, model: type[Metrics]) -> Iterator[tuple[str, Metrics]]:
    for step in audit.fresh_steps_of(kind):
        with suppress(NoEvidence):
            yield step.name, audit.fresh_metrics(step.name, model)


def divergences(audit: Audit) -> Iterator[tuple[str, Divergence]]:
    for step in audit.fresh_steps_of(kinds.KLD_SUMMARY):
        with suppress(NoEvidence):
            yield step.name, divergence(audit, step.name)


def sweeps(audit: Audit) -> Iterator[tuple[str, SweepMetrics]]:
    return fresh_metrics(audit, kinds.SWEEP, SweepMetrics)


def released(audit: Audit) -> list[str]:
    """The release files, and the models whose figures a fresh record carries over to them."""
    names = list(audit.protocol.release)
    for step in reversed(audit.fresh_steps_of(kinds.EQUIVALENT)):
        if set(step.sources(Relation.CANDIDATE)) & set(names):
            names += step.sources(Relation.DATA)
    return names


def whose(found: KldMetrics) -> list[str]:
    return [f"{found.measured_by}'s own figure"] if found.measured_by else []


def against_first(found: KldMetrics) -> list[Pair]:
    """Each later candidate against the first."""
    baselines = [each.name for each in found.candidates[:1]]
    return [p for p in found.pairs if p.baseline in baselines and "mean_kld" in p.metrics]


def sizes(audit: Audit, found: KldMetrics) -> dict[str, int]:
    models = {each.name: audit.artifacts.get(model_of(each.name)) for each in found.candidates}
    return {name: artifact.size for name, artifact in models.items() if artifact}


def worth_their_size(audit: Audit, found: KldMetrics) -> list[CandidateFigures]:
    known, by_name = sizes(audit, found), {each.name: each for each in found.candidates}
    points = {name: (count, by_name[name].mean_kld) for name, count in known.items()}
    return [by_name[name] for name in frontier(points)]


def labelled(audit: Audit, candidate: str) -> str:
    unknown = audit.lineage.unknown(model_of(candidate))
    return f"{candidate} ({UNKNOWN_CALIBRATION})" if unknown else candidate


def _named(audit: Audit, found: Divergence, candidate: str) -> str:
    overlaps = found.overlapping.get(model_of(candidate))
    return labelled(audit, candidate) + (f" ({OVERLAPS})" if overlaps else "")


def candidates_table(audit: Audit, found: Divergence) -> Table:
    known = sizes(audit, found)
    rows = [
        [
            _named(audit, found, each.name),
            size(known[each.name]) if each.name in known else "-",
            figure(each.mean_kld, each.intervals.get("mean_kld")),
            figure(each.perplexity),
            figure(each.top1_agreement, form=".1%"),
        ]
        for each in found.candidates
    ]
    divergence = f"Mean KLD, by {found.measured_by}" if found.measured_by else "Mean KLD"
    return Table(["Model", "Size", divergence, "Perplexity", "Same top token"], rows)


def pairs_table(audit: Audit, found: Divergence) -> Table:
    rows = []
    for pair in against_first(found):
        kld = pair.metrics["mean_kld"]
        rows.append(
            [
                " against ".join(_named(audit, found, n) for n in (pair.candidate, pair.baseline)),
                figure(kld.ratio, kld.ratio_interval, ".3g"),
                figure(kld.difference, kld.difference_interval, ".3g"),
                f"{kld.windows_won} of {kld.windows}",
            ]
        )
    return Table(["Pair", "KLD ratio", "KLD difference", "Windows won"], rows)


def tail_table(audit: Audit, found: KldMetrics) -> Table:
    levels = {"50": "Median", "90": "90%", "99": "99%", "99.9": "99.9%"}
    rows = [
        [labelled(audit, each.name)]
        + [figure(each.kld_percentiles.get(level), form=".3g") for level in levels]
        + [figure(each.max_kld, form=".3g")]
        for each in found.candidates
        if each.kld_percentiles
    ]
    return Table(["KLD of single tokens", *levels.values(), "Worst"], rows)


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


def details_table(audit: Audit, found: KldMetrics) -> Table:
    def sampled(part: Figures | None, metric: str, form: str = ".4g") -> str:
        return figure(getattr(part, metric), part.intervals.get(metric), form) if part else "-"

    columns = [
        {
            "Mean KLD of clean windows": sampled(each.clean, "mean_kld"),
            "Clean windows": f"{each.clean.windows} of {each.windows}" if each.clean else "-",
            "Mean KLD, domains weighted equally": sampled(each.domain_mean, "mean_kld"),
            "Reference's top token in the top five": sampled(each, "top5_agreement", ".1%"),
            "Perplexity ratio": sampled(each, "perplexity_ratio"),
            "True token's probability, mean change": sampled(each, "mean_delta_p", "+.3g"),
            "True token's probability, RMS change": sampled(each, "rms_delta_p", ".3g"),
            "Best temperature": figure(
                each.confidence.best_temperature if each.confidence else None, form=".3g"
            ),
        }
        for each in found.candidates
    ]
    rows = [[name, *(each[name] for each in columns)] for first in columns[:1] for name in first]
    header = ["Details", *(labelled(audit, each.name) for each in found.candidates)]
    return Table(header, [row for row in rows if set(row[1:]) != {"-"}])


def left_out(found: Divergence) -> list[str]:
    sentences = []
    if found.dropped:
        sentences.append(f"Windows dropped because they overlap calibration data: {found.dropped}.")
    if found.empty_domains:
        sentences.append(f"{found.no_windows_in()}.")
    return sentences


def scope(found: Divergence) -> str:
    if not found.candidates:
        return ""
    first = found.candidates[0]
    sentences = [
        f"KL(reference ‖ model) in nats, over {first.tokens:,} tokens in {first.windows} windows."
    ]
    sentences += left_out(found)
    if found.measured_by:
        sentences.append(f"These are {found.measured_by}'s own figures.")
    if first.reference_perplexity is not None:
        sentences.append(f"The reference's perplexity is {figure(first.reference_perplexity)}.")
    if first.intervals:
        sentences.append("Brackets hold 95% intervals, from resampling windows.")
    else:
        sentences.append(f"No intervals: {first.why_no_intervals or 'none were recorded'}.")
    return " ".join(sentences)
