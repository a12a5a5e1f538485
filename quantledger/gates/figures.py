"""Gates on figures. A sampled figure is judged by the worse end of its interval."""

from collections.abc import Collection, Iterator

from quantledger.gates import speed
from quantledger.gates.audit import Audit, Finding, NoEvidence
from quantledger.gates.divergence import Divergence, divergence
from quantledger.gates.evidence import imported_labels
from quantledger.gates.metric_paths import dig, split_metric
from quantledger.schemas import kinds
from quantledger.schemas.explain import suggest
from quantledger.schemas.gates import (
    ImprovesGate,
    NoRegressionGate,
    PairedGate,
    ThresholdGate,
)
from quantledger.schemas.metrics import (
    HIGHER_IS_BETTER,
    POOLS,
    Comparison,
    Figures,
    Interval,
    KldMetrics,
    Pair,
)

_SELECTORS = {
    kinds.KLD_SUMMARY: ("candidate", "domain"),
    kinds.SWEEP: ("candidate", "level", "prompt_tokens"),
}
_NO_POOL = {
    "clean": "its calibration is unknown, or no window was checked and found clean",
    "domain_mean": "its engine gives no figures by domain",
}
_NO_INTERVAL = "has no interval to judge it by: there are too few windows, or it never has one."


def threshold(audit: Audit, gate: ThresholdGate) -> Finding:
    finding = Finding()
    stage, path = split_metric(gate.metric, audit.steps)
    readings = list(_readings(audit, gate, stage, path))
    finding.labels += imported_labels(audit, [stage])
    for reading, span in readings:
        if gate.min is not None:
            finding.expect(span.low >= gate.min, f"{reading}; the least allowed is {gate.min:g}.")
        if gate.max is not None:
            finding.expect(span.high <= gate.max, f"{reading}; the most allowed is {gate.max:g}.")
    return finding


def _readings(
    audit: Audit, gate: ThresholdGate, stage: str, path: str
) -> Iterator[tuple[str, Interval]]:
    """Each figure that the gate selects, in words and as the span in which it lies."""
    record = audit.fresh_record(stage)
    usage = path.startswith("usage.")
    takes = () if usage else _SELECTORS.get(record.kind, ())
    for selector in ("candidate", "domain", "level", "prompt_tokens"):
        if getattr(gate, selector) is not None and selector not in takes:
            raise NoEvidence(f"{gate.metric} has no `{selector}` to select.")
    exact = []
    if usage:
        for step in [
            each.name for each in audit.protocol.steps if stage in (each.name, each.stage)
        ]:
            used = audit.fresh_record(step).model_dump(include={"usage"})
            value = _number(dig(used, path), f"{step}.{path}", used["usage"] or ())
            exact.append((f"{step}.{path} is {value:.10g}", value))
    elif record.kind == kinds.KLD_SUMMARY:
        yield from _sampled(divergence(audit, stage), gate, path)
    elif record.kind == kinds.SWEEP:
        selected = gate.model_dump(include=set(takes))
        exact = speed.readings(record.metrics, path, stage=stage, **selected)
    else:
        value = _number(dig(record.metrics, path), gate.metric, record.metrics)
        exact = [(f"{gate.metric} is {value:.10g}", value)]
    yield from ((text, Interval(low=value, high=value)) for text, value in exact)


def _number(value: object, name: str, known: Collection[str]) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        last = name.rpartition(".")[2]
        hint = "" if last in known else suggest(last, known)
        raise NoEvidence(f"{name} is missing, void or not a number.{hint}")
    return value


def _sampled(found: KldMetrics, gate: ThresholdGate, path: str) -> Iterator[tuple[str, Interval]]:
    candidates = [each for each in found.candidates if gate.candidate in (None, each.name)]
    if not candidates:
        hint = suggest(gate.candidate or "", [each.name for each in found.candidates])
        raise NoEvidence(f'{gate.metric} has no candidate "{gate.candidate}".{hint}')
    pool, _, rest = path.partition(".")
    pool, path = (pool, rest) if pool in POOLS else ("", path)
    if pool and gate.domain:
        raise NoEvidence(f"{gate.metric} has no `domain` to select.")
    for candidate in candidates:
        figures: Figures | None = candidate.domains.get(gate.domain) if gate.domain else candidate
        if figures is None:
            hint = suggest(gate.domain or "", candidate.domains)
            raise NoEvidence(f'{gate.metric} has no domain "{gate.domain}".{hint}')
        if pool and (figures := getattr(candidate, pool)) is None:
            raise NoEvidence(f'"{candidate.name}" has no {gate.metric}: {_NO_POOL[pool]}.')
        values = dict(figures)
        value = _number(values.get(path), gate.metric, values)
        name = f'{gate.metric} of "{candidate.name}"' + (
            f" in {gate.domain}" if gate.domain else ""
        )
        if path in ("windows", "tokens"):
            yield f"{name} is {value}", Interval(low=value, high=value)
        elif path in figures.intervals:
            yield f"{name} is {value:.4g} {_show(figures.intervals[path])}", figures.intervals[path]
        else:
            raise NoEvidence(f"{name} {_NO_INTERVAL}")


def improves(audit: Audit, gate: ImprovesGate) -> Finding:
    finding = Finding()
    _, pair, metric = _pair(audit, gate)
    comparison = pair.metrics[metric]
    worst, statement = _worst_loss(comparison, gate, metric, "")
    side = "above" if metric in HIGHER_IS_BETTER else "below"
    finding.expect(worst < 0, f"{statement}; all of the interval must be {side} 0.")
    if gate.max_ratio is not None:
        if comparison.ratio_interval is None or metric in HIGHER_IS_BETTER:
            raise NoEvidence(f"{gate.metric} has no ratio that `max_ratio` could bound.")
        finding.expect(
            comparison.ratio_interval.high <= gate.max_ratio,
            f"The ratio is {comparison.ratio or 0:.3g} {_show(comparison.ratio_interval)};"
            f" the most allowed is {gate.max_ratio:g}.",
        )
    return finding


def no_regression(audit: Audit, gate: NoRegressionGate) -> Finding:
    finding = Finding()
    found, pair, metric = _pair(audit, gate)
    if found.empty_domains:
        finding.faults.append(f"{found.no_windows_in()}, so a regression there would not show.")
    for domain, comparisons in sorted(pair.domains.items()):
        worst, statement = _worst_loss(comparisons.get(metric), gate, metric, f" in {domain}")
        finding.expect(worst <= gate.margin, f"{statement}; it may be worse by {gate.margin:g}.")
    return finding


def _pair(audit: Audit, gate: PairedGate) -> tuple[Divergence, Pair, str]:
    stage, metric = split_metric(gate.metric, audit.steps)
    found = divergence(audit, stage)
    if found.measured_by:
        raise NoEvidence(f"{found.measured_by} gives no paired interval to judge {gate.metric} by.")
    for pair in found.pairs:
        if (pair.candidate, pair.baseline) == (gate.candidate, gate.baseline):
            if metric not in pair.metrics:
                raise NoEvidence(f"{gate.metric} is not compared.{suggest(metric, pair.metrics)}")
            return found, pair, metric
    raise NoEvidence(f'"{stage}" does not compare "{gate.candidate}" with "{gate.baseline}".')


def _worst_loss(
    comparison: Comparison | None, gate: PairedGate, metric: str, where: str
) -> tuple[float, str]:
    """How much worse than the baseline the candidate may be, within the interval."""
    name = f'{gate.metric}{where}, "{gate.candidate}" minus "{gate.baseline}",'
    if comparison is None or (span := comparison.difference_interval) is None:
        raise NoEvidence(f"{name} {_NO_INTERVAL}")
    worst = -span.low if metric in HIGHER_IS_BETTER else span.high
    return worst, f"{name} is {comparison.difference:.4g} {_show(span)}"


def _show(span: Interval) -> str:
    return f"[{span.low:.4g}, {span.high:.4g}]"
