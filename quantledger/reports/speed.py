"""The tables of a sweep. A void level shows its runs and its reasons, and no figure."""

from collections.abc import Iterator

from quantledger.gates.audit import Audit, NoEvidence, typed
from quantledger.gates.speed import UNBOUND
from quantledger.reports.text import Table, figure
from quantledger.schemas import kinds
from quantledger.schemas.speed import Flag, Level, SpeedRun, SweepMetrics

_FLAGS: dict[Flag, str] = {
    "early-stop": "a stream stopped before its token count",
    "overrun": "a stream went past its token count",
    "cache-hit": "the engine had a prompt cached past its nonce",
    "unconfirmed-count": "the text does not account for the token count, and no replay could",
    "client-bound": "the client, not the engine, was the bottleneck",
    "buffered": "the text was held back and sent at once, so its pace is not the engine's",
}
_PLACE = ["Subject", "Prompt", "Streams"]


def tables(audit: Audit) -> Iterator[tuple[str, list[Table], str]]:
    """Each fresh sweep's name, its tables, and the notes that belong under them."""
    for step in audit.protocol.steps:
        if step.kind == kinds.SWEEP:
            try:
                found = typed(SweepMetrics, audit.fresh_record(step.name).metrics, step.name)
            except NoEvidence:
                continue
            made = [_levels(found), _details(found), _drift(found), _runs(found)]
            yield step.name, [table for table in made if table.rows], " ".join(_notes(found))


def _number(value: float | None) -> str:
    return figure(value, form=",.0f" if value and value >= 100 else ".3g")


def _subject(found: SweepMetrics, name: str) -> str:
    bound = any(each.bound for each in found.subjects if each.name == name)
    return name if bound else f"{name} ({UNBOUND})"


def _place(found: SweepMetrics, level: Level) -> list[str]:
    subject = _subject(found, level.subject) + ", again" * level.repeat
    return [subject, str(level.prompt_tokens), str(level.level)]


def _marks(level: Level) -> str:
    if level.void:
        return f"void: {'; '.join(level.why_void)}"
    return ", ".join([*level.flags, *["thin"] * level.thin, *["queued"] * level.queued])


def _levels(found: SweepMetrics) -> Table:
    header = ["TTFT ms", "p95", "Tok/s each", "Tok/s total", "Spread", "Overlap", "Notes"]
    rows = [
        [
            *_place(found, each),
            *map(_number, (each.ttft_ms_p50, each.ttft_ms_p95)),
            *map(_number, (each.decode_tok_s_p50, each.total_tok_s)),
            figure(each.spread.get("total_tok_s"), form=".1%"),
            figure(each.overlap, form=".0%"),
            _marks(each),
        ]
        for each in found.levels
    ]
    return Table([*_PLACE, *header], rows)


def _details(found: SweepMetrics) -> Table:
    header = ["Sum of rates", "ITL ms", "p95", "Server's tok/s", "Client CPU s", "Engine CPU s"]
    rows = [
        [
            *_place(found, each),
            _number(each.decode_tok_s_sum) + " (queued)" * each.queued,
            *map(_number, (each.itl_ms_p50, each.itl_ms_p95, each.server_tok_s)),
            *map(_number, (each.client_cpu_s, each.engine_cpu_s)),
        ]
        for each in found.levels
        if not each.void
    ]
    return Table([*_PLACE, *header], rows)


def _drift(found: SweepMetrics) -> Table:
    names = ("ttft_ms_p50", "decode_tok_s_p50", "total_tok_s")
    rows = [
        [_subject(found, each.subject), str(each.prompt_tokens), str(each.level)]
        + [figure(each.change.get(name), form="+.1%") for name in names]
        for each in found.drift
    ]
    return Table(["Drift of", *_PLACE[1:], "TTFT", "Tok/s each", "Tok/s total"], rows)


def _run(run: SpeedRun, level: Level) -> str:
    shown = "ended" if level.void else _number(run.readings.total_tok_s)
    shown = "void" if run.void else shown
    return f"({shown})" if run.warm_up else shown


def _runs(found: SweepMetrics) -> Table:
    rows = [
        [*_place(found, each), " ".join(_run(run, each) for run in each.runs)]
        for each in found.levels
    ]
    return Table([*_PLACE, "Tok/s total of each run (warm-up)"], rows)


def _notes(found: SweepMetrics) -> Iterator[str]:
    for best in found.headlines:
        yield (
            f"{_subject(found, best.subject)} reaches {_number(best.total_tok_s)} tokens/s in total"
            f" at level {best.level}, with {best.prompt_tokens} prompt tokens."
        )
    if not found.headlines:
        yield "No level is sound enough for a headline."
    prefix = f", after a shared prefix of {found.shared_prefix}" * bool(found.shared_prefix)
    yield f"Medians over runs of {found.max_tokens} greedy tokens{prefix}."
    if found.chat:
        yield "Chat mode: not comparable with raw completion, or between engines."
    for flag in sorted({flag for each in found.levels for flag in each.flags}):
        yield f"{flag}: {_FLAGS[flag]}."
    if unchecked := {each.subject: None for each in found.levels if not each.prompts_checked}:
        yield f"Prompt counts are unchecked for {', '.join(unchecked)}."
    if not all(each.bound for each in found.subjects):
        yield f"A server given by its URL is {UNBOUND}: nothing ties it to a binary or a model."
    if found.drift:
        yield "Drift is not corrected for."
    if any(each.bound for each in found.subjects):
        yield f"Threads: {found.conditions.threads}. Page cache: {found.conditions.page_cache}."
    if found.conditions.client_core is not None:
        yield f"The client was pinned to CPU {found.conditions.client_core}."
    for peak, unit in ((found.conditions.peak_celsius, "°C"), (found.conditions.peak_watts, "W")):
        if peak is not None:
            yield f"Sensors peaked at {peak:.0f} {unit}."
