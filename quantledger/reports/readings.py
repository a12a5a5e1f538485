"""Every figure of an audit under a name of its own, for markers, exports and comparisons."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from quantledger.gates.audit import Audit, NoEvidence
from quantledger.gates.disjoint import UNKNOWN_CALIBRATION, overlapping
from quantledger.gates.divergence import Divergence
from quantledger.gates.evidence import IMPORTED
from quantledger.gates.freshness import flatten
from quantledger.gates.speed import UNBOUND
from quantledger.reports import results
from quantledger.reports.text import Table, figure
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.metrics import POOLS, Comparison, Figures, Interval, KldMetrics
from quantledger.schemas.speed import Speeds, SweepMetrics

_SOURCES = {
    kinds.EVIDENCE: IMPORTED,
    kinds.COMMAND: "printed by its command",
    kinds.FUNCTION: "returned by its function",
    kinds.EXPLAIN: "from generating on one prompt",
    kinds.TIMING: "from runs of an outside engine",
    kinds.TEACHER_AUDIT: "counted in the teacher data",
}
"""The kinds whose figures have no table of their own."""
_HEADLINE = (
    *("mean_kld", "perplexity", "top1_agreement", "mean_kld.ratio"),
    *("total_tok_s", "decode_tok_s_p50", "ttft_ms_p50"),
)


@dataclass(frozen=True)
class Reading:
    stage: str
    metric: str
    value: float | None
    """None if it is void."""
    interval: Interval | None = None
    model: str = ""
    baseline: str = ""
    domain: str = ""
    """A kind of text, or a sweep's prompt length and level."""
    labels: tuple[str, ...] = ()
    """What must be said wherever the figure is."""
    headline: bool = True

    @property
    def subject(self) -> str:
        return f"{self.model}-vs-{self.baseline}" if self.baseline else self.model

    @property
    def name(self) -> str:
        domain = f"domains.{self.domain}" if self.domain in POOLS else self.domain
        return ".".join(filter(None, [self.stage, self.subject, domain, self.metric]))

    def shown(self, form: str | None = None) -> str:
        if self.value is None:
            return "void"
        return figure(self.value, self.interval, form or default_form(self.value))


def default_form(value: float) -> str:
    return "," if isinstance(value, int) else ",.0f" if 1e3 <= abs(value) < 1e15 else ".4g"


def readings(audit: Audit) -> Iterator[Reading]:
    divergences = dict(results.divergences(audit))
    swept = dict(results.sweeps(audit))
    for stage in results.fresh_entries(audit):
        if stage in divergences:
            found = divergences[stage]
            tainted = _overlapping_domains(found)
            for each in _of_divergence(stage, found):
                labels = _unknown(audit, [each.model, each.baseline]) + results.whose(found)
                places = {(results.model_of(n), each.domain) for n in (each.model, each.baseline)}
                if places & tainted and not each.metric.startswith("clean."):
                    labels.append(results.OVERLAPS)
                headline = each.metric in _HEADLINE and not each.domain
                headline &= each.baseline in ("", found.candidates[0].name)
                yield replace(each, labels=tuple(labels), headline=headline)
        elif stage in swept:
            yield from _of_sweep(stage, swept[stage])
        else:
            yield from of_record(audit, stage)


def of_record(audit: Audit, stage: str) -> Iterator[Reading]:
    """The numbers among its metrics, outside lists."""
    step, record = audit.steps[stage], audit.entries[stage].record
    labels = [IMPORTED] if record.kind == kinds.EVIDENCE else []
    if step.sources(Relation.WINDOWS):
        models = step.sources(Relation.CANDIDATE)
        labels += _unknown(audit, models)
        with suppress(NoEvidence):
            labels += [results.OVERLAPS] * any(overlapping(audit, step, each) for each in models)
    for metric, value in _numbers(record.metrics, void=record.kind in _SOURCES):
        yield Reading(stage, metric, value, labels=tuple(labels))


def _numbers(metrics: Mapping[str, Any], void: bool = False) -> Iterator[tuple[str, float | None]]:
    for name, value in sorted(flatten(metrics).items()):
        if (type(value) in (int, float) or (void and value is None)) and name[:1] != "$":
            yield name, value


def _unknown(audit: Audit, models: list[str]) -> list[str]:
    unknown = any(audit.lineage.unknown(results.model_of(name)) for name in models if name)
    return [UNKNOWN_CALIBRATION] if unknown else []


def _overlapping_domains(found: Divergence) -> set[tuple[str, str]]:
    """Each model with each domain in which it has an overlap, and with "" for the whole text."""
    domains = {w.name: w.domain for each in found.candidates[:1] for w in each.per_window}
    return {
        (model, domain)
        for model, windows in found.overlapping.items()
        for window in windows
        for domain in ("", domains.get(window, ""))
    }


def _of_divergence(stage: str, found: KldMetrics) -> Iterator[Reading]:
    for each in found.candidates:
        parts: list[tuple[str, Figures]] = [("", each), *sorted(each.domains.items())]
        for domain, part in parts:
            for metric, value in _numbers(part.model_dump(exclude=_NESTED)):
                pool, _, last = metric.rpartition(".")
                holder = getattr(part, pool) if pool in POOLS else part
                yield Reading(
                    stage, metric, value, holder.intervals.get(last), each.name, "", domain
                )
    for pair in found.pairs:
        groups = [("", "", pair.metrics), *(("", f"{p}.", getattr(pair, p)) for p in POOLS)]
        groups += [(domain, "", pair.domains[domain]) for domain in sorted(pair.domains)]
        for domain, pool, comparisons in groups:
            for metric, comparison in sorted(comparisons.items()):
                for name, value, interval in _of_comparison(metric, comparison):
                    yield Reading(
                        stage, pool + name, value, interval, pair.candidate, pair.baseline, domain
                    )


_NESTED: dict[str, Any] = dict.fromkeys(("domains", "per_window", "intervals"), True) | {
    pool: {"intervals"} for pool in POOLS
}


def _of_comparison(metric: str, found: Comparison) -> Iterator[tuple[str, float, Interval | None]]:
    yield f"{metric}.difference", found.difference, found.difference_interval
    yield f"{metric}.windows_won", found.windows_won, None
    if found.ratio is not None:
        yield f"{metric}.ratio", found.ratio, (span := found.ratio_interval)
        if metric == "mean_kld":
            rest = Interval(low=1 - span.high, high=1 - span.low) if span else None
            yield f"{metric}.reduction", 1 - found.ratio, rest


def _of_sweep(stage: str, found: SweepMetrics) -> Iterator[Reading]:
    unbound = {subject.name for subject in found.subjects if not subject.bound}
    for level in found.levels:
        labels = [*level.flags, *["thin"] * level.thin, *["queued"] * level.queued]
        labels += [UNBOUND] if level.subject in unbound else []
        labels += ["chat mode"] * found.chat
        where = f"prompt{level.prompt_tokens}.level{level.level}" + ".repeat" * level.repeat
        for metric in Speeds.model_fields:
            if (value := getattr(level, metric)) is not None or level.void:
                yield Reading(
                    stage,
                    metric,
                    None if level.void else value,
                    model=level.subject,
                    domain=where,
                    labels=tuple(labels),
                    headline=metric in _HEADLINE and not level.repeat,
                )


def costs(audit: Audit) -> Iterator[Reading]:
    for stage, entry in results.fresh_entries(audit).items():
        if usage := entry.record.usage:
            yield Reading(stage, "usage.wall_seconds", usage.wall_seconds)
            yield Reading(stage, "usage.peak_memory", usage.peak_memory)


def other_stages(audit: Audit) -> list[str]:
    """Commands that printed figures, and evidence stages that brought some in."""
    entries = results.fresh_entries(audit).items()
    return [n for n, e in entries if e.record.kind in _SOURCES and any(of_record(audit, n))]


def other_figures_table(audit: Audit) -> Table:
    rows = [
        [each.name, each.shown(".6g"), _SOURCES[audit.steps[stage].kind]]
        for stage in other_stages(audit)
        for each in of_record(audit, stage)
    ]
    return Table(["Figure", "Value", "Source"], rows)
