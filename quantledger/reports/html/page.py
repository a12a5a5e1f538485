"""One self-contained page: no script, and nothing that loads from anywhere."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from quantledger.gates.audit import Audit
from quantledger.gates.freshness import flatten
from quantledger.reports import (
    changes,
    changes_report,
    healing,
    markdown,
    overview,
    readings,
    results,
    selection,
    speed,
)
from quantledger.reports.html import lineage
from quantledger.reports.html.canvas import Plot
from quantledger.reports.html.divergence_plots import DivergencePlots
from quantledger.reports.html.speed_plots import sweep_plots
from quantledger.reports.html.stage_plots import healing_plots, memory_plots
from quantledger.reports.text import Table, duration, figure, printable, size
from quantledger.schemas.gates import Check
from quantledger.schemas.listing import listed
from quantledger.schemas.metrics import Interval
from quantledger.schemas.receipt import AuditPredicate

_FILES_IN_TITLE = 3
_MODELS_WITH_TILES = 2


@dataclass(frozen=True)
class Section:
    title: str
    stages: list[str]
    """Those whose records hold its figures."""
    note: str = ""
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)


@dataclass(frozen=True)
class Tile:
    title: str
    value: str
    detail: str
    stage: str


def render(predicate: AuditPredicate) -> str:
    audit = Audit.of_receipt(predicate)
    inputs = overview.input_names(audit)
    ancestors = {name for each in audit.protocol.release for name in audit.lineage.line(each)}
    origins = [audit.artifacts[name].source for name in inputs if name in ancestors]
    numbers = defaultdict(list)
    for each in readings.readings(audit):
        if not (each.domain or each.baseline):
            numbers[each.stage].append((each.name.removeprefix(f"{each.stage}."), each.shown()))
    return _template(
        "report.html",
        title=listed(overview.release_names(audit), _FILES_IN_TITLE) or "Audit",
        origins=[each.removeprefix("hf://").partition("@")[0] for each in origins if each],
        audit=audit,
        outcome=overview.outcome(predicate.verdicts),
        caveats=overview.caveats(audit, predicate.verdicts),
        checks=[Check.of(verdict) for verdict in predicate.verdicts],
        tiles=list(_tiles(audit)),
        release=overview.files_table(audit, audit.protocol.release, "Release file"),
        sections=[s for s in _sections(audit) if s.plots or any(t.rows for t in s.tables)],
        graph=lineage.graph(audit),
        layout=lineage,
        inputs=overview.files_table(audit, inputs, "Input"),
        environment=overview.environment_table(audit),
        fresh=results.fresh_entries(audit),
        anchors={name: f"record-{number}" for number, name in enumerate(audit.steps, 1)},
        numbers=numbers,
        digests=lambda files: [(role, files[role].sha256) for role in sorted(files)],
        colophon=overview.colophon(predicate),
    )


def render_changes(found: changes.Changes) -> str:
    return _template(
        "changes.html",
        title=changes_report.TITLE,
        caveats=found.caveats,
        tables=list(changes_report.tables(found)),
        colophon=changes_report.scope(found),
    )


def _template(name: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters |= {"size": size, "duration": duration, "settings": _settings}
    return f"{markdown.MARK}\n{environment.get_template(name).render(values)}\n"


def _settings(config: dict[str, Any]) -> list[tuple[str, str]]:
    return [(key, json.dumps(v, ensure_ascii=False)) for key, v in sorted(flatten(config).items())]


def _sections(audit: Audit) -> Iterator[Section]:
    divergences = list(results.divergences(audit))
    for stage, found in divergences:
        plots, of = DivergencePlots(audit, found), f": {stage}" if len(divergences) > 1 else ""
        tables = [results.candidates_table(audit, found), results.domains_table(audit, found)]
        tables.append(results.details_table(audit, found))
        yield Section(f"Divergence{of}", [stage], results.scope(found), tables, [*plots.overall()])
        tables = [results.pairs_table(audit, found)]
        yield Section(f"Paired results{of}", [stage], "", tables, [*plots.paired()])
        tables = [results.tail_table(audit, found)]
        yield Section(f"Tail and reliability{of}", [stage], "", tables, [*plots.distributions()])
    choices = dict(selection.tables(audit))
    yield Section("Selection", list(choices), tables=list(choices.values()))
    healed = list(healing.runs(audit))
    for stage, run in healed:
        title = f"Healing: {stage.partition('/')[0]}" if len(healed) > 1 else "Healing"
        tables = [healing.roles_table(run)]
        yield Section(title, [stage], healing.scope(run), tables, [*healing_plots(run)])
    sweeps = dict(results.sweeps(audit))
    for stage, tables, notes in speed.tables(audit):
        title = f"Speed: {stage}" if len(sweeps) > 1 else "Speed"
        yield Section(title, [stage], notes, tables, [*sweep_plots(sweeps[stage])])
    yield Section(
        "Other figures", readings.other_stages(audit), tables=[readings.other_figures_table(audit)]
    )
    fresh = results.fresh_entries(audit).items()
    usages = {stage: entry.record.usage for stage, entry in fresh if entry.record.usage}
    yield Section("Memory", [], plots=[*memory_plots(usages)])


def _tiles(audit: Audit) -> Iterator[Tile]:
    """The headline figures, unless so many files are released that a table serves better."""
    measured = [
        (stage, found, each)
        for stage, found in results.divergences(audit)
        for each in found.candidates
        if each.name in results.released(audit)
    ]
    for stage, found, each in measured if len(measured) <= _MODELS_WITH_TILES else []:
        name = results.labelled(audit, each.name)
        about = "" if len(measured) == 1 and audit.protocol.release == [name] else f" · {name}"
        about += f" · {stage}" if len({stage for stage, _, _ in measured}) > 1 else ""
        about += "".join(f" · {label}" for label in results.whose(found))
        span = _span(each.intervals.get("mean_kld"), ".3g")
        yield Tile(f"Mean KLD{about}", figure(each.mean_kld, form=".3g"), span, stage)
        for pair in results.against_first(found):
            if pair.candidate == each.name and (kld := pair.metrics["mean_kld"]).ratio is not None:
                title = f"KLD against {results.labelled(audit, pair.baseline)}{about}"
                yield Tile(title, f"{kld.ratio:.3g}\u00d7", _span(kld.ratio_interval, ".3g"), stage)
        span = _span(each.intervals.get("top1_agreement"), ".1%")
        yield Tile(f"Same top token{about}", f"{each.top1_agreement:.1%}", span, stage)
        if each.perplexity is not None:
            reference = f"reference: {figure(each.reference_perplexity)}"
            yield Tile(f"Perplexity{about}", figure(each.perplexity), reference, stage)


def _span(interval: Interval | None, form: str) -> str:
    return f"95%: {interval.low:{form}} to {interval.high:{form}}" if interval else "no interval"
