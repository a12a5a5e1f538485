"""What gates may read of a sweep. A level with anything amiss gives no figure."""

from collections.abc import Iterator

from pydantic import JsonValue

from quantledger.gates.audit import NoEvidence, typed
from quantledger.schemas.artifact import Relation
from quantledger.schemas.explain import suggest
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record
from quantledger.schemas.speed import Level, Speeds, SweepMetrics

UNBOUND = "unbound"


def readings(
    record_metrics: JsonValue,
    path: str,
    *,
    stage: str,
    candidate: str | None = None,
    level: int | None = None,
    prompt_tokens: int | None = None,
) -> list[tuple[str, float]]:
    """A description and a value for each selected level.

    `path` is FIGURE, spread.FIGURE or drift.FIGURE; `drift` alone is that of total_tok_s. A drift
    is given without its sign. `candidate` is a model, an engine, or model@engine.
    """
    found = typed(SweepMetrics, record_metrics, stage)
    aspect, _, name = ("drift.total_tok_s" if path == "drift" else path).rpartition(".")
    if aspect not in ("", "spread", "drift") or name not in Speeds.model_fields:
        known = [
            f"{lead}{key}" for lead in ("", "spread.", "drift.") for key in Speeds.model_fields
        ]
        raise NoEvidence(f'"{stage}" has no figure "{path}".{suggest(path, known)}')
    levels = _selected(found, stage, candidate, level, prompt_tokens)
    if aspect == "drift":
        repeated = {each.subject for each in levels if each.repeat}
        if not repeated:
            raise NoEvidence(
                f'"{stage}" has no drift here: only the first of several subjects is run again.'
            )
        levels = [each for each in levels if each.subject in repeated]
    results = []
    for each in levels:
        what = f"{stage}.{path} of {_place(each)}"
        _require_sound(each, name, what)
        if aspect == "drift" and not each.repeat:
            continue
        value = _value(found, each, aspect, name)
        if value is None:
            raise NoEvidence(f"{what} was not measured.")
        results.append((f"{what} is {value:.4g}" + " in chat mode" * found.chat, value))
    return results


def binding_faults(step: Step, record: Record) -> Iterator[str]:
    read = {each.sha256 for each in record.inputs.values() if each.relation == Relation.CANDIDATE}
    for subject in typed(SweepMetrics, record.metrics, step.name).subjects:
        if not subject.bound:
            yield (
                f'"{step.name}" measured "{subject.name}" at a URL, so it is {UNBOUND}: nothing'
                " ties that server to a binary or a model. Let the sweep start it."
            )
        elif subject.model_sha256 not in read:
            yield f'"{step.name}" measured "{subject.name}" on other bytes than its models.'


def _selected(
    found: SweepMetrics, stage: str, candidate: str | None, level: int | None, length: int | None
) -> list[Level]:
    aliases = {each.name: (each.name, each.model, each.engine) for each in found.subjects}
    names = [name for name, known in aliases.items() if candidate is None or candidate in known]
    if candidate and not names:
        raise NoEvidence(f'"{stage}" has no candidate "{candidate}".{suggest(candidate, aliases)}')
    levels = [
        each
        for each in found.levels
        if each.subject in names
        and level in (None, each.level)
        and length in (None, each.prompt_tokens)
    ]
    if not levels:
        asked = [f"level {level}"] * bool(level) + [f"{length} prompt tokens"] * bool(length)
        raise NoEvidence(f'"{stage}" measured nothing at {" and ".join(asked) or "all"}.')
    return levels


def _place(level: Level) -> str:
    again = " again" if level.repeat else ""
    return f'"{level.subject}"{again} at level {level.level}, {level.prompt_tokens} prompt tokens,'


def _require_sound(level: Level, figure: str, what: str) -> None:
    if level.void:
        raise NoEvidence(f"{what} is void: {'; '.join(level.why_void)}.")
    if level.thin:
        raise NoEvidence(f"{what} is thin: it has fewer than two scored runs.")
    if level.flags:
        raise NoEvidence(f"{what} is flagged: {', '.join(level.flags)}.")
    if level.queued and figure == "decode_tok_s_sum":
        raise NoEvidence(f"{what} adds up streams that were queued. Judge total_tok_s.")


def _value(found: SweepMetrics, level: Level, aspect: str, name: str) -> float | None:
    if aspect == "spread":
        return level.spread.get(name)
    if aspect == "drift":
        for drift in found.drift:
            if (drift.prompt_tokens, drift.level) == (level.prompt_tokens, level.level):
                return abs(drift.change[name]) if name in drift.change else None
        return None
    value: float | None = getattr(level, name)
    return value
