"""Why a record does not stand for a step as it is today."""

from collections.abc import Iterator, Mapping
from typing import Any

from quantledger.schemas.artifact import Artifact
from quantledger.schemas.environment import Identity
from quantledger.schemas.gates import Cause, CauseKind
from quantledger.schemas.listing import listed
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

_MEMBERS_NAMED = 3
_ENDINGS = {
    "failed": "failed",
    "stopped": "was stopped by the watchdog",
    "invalid": "is invalid",
    "interrupted": "was interrupted",
}


def own_causes(
    step: Step,
    record: Record | None,
    artifacts: Mapping[str, Artifact],
    identity: Identity | None = None,
) -> list[Cause]:
    """Empty if the record is fresh. The environment is compared only if `identity` is given."""
    if record is None:
        return [_cause(step, "attempt", step.name, "it has not run")]
    if record.outcome != "succeeded":
        detail = f": {record.error}" if record.error else ""
        message = f"its last attempt {_ENDINGS[record.outcome]}{detail}"
        return [_cause(step, "attempt", step.name, message, record.outcome)]
    return [*_work(step, record, artifacts, identity), *_outputs(step, record, artifacts)]


def _work(
    step: Step, record: Record, artifacts: Mapping[str, Artifact], identity: Identity | None
) -> Iterator[Cause]:
    """The differences that would make running the step again another piece of work."""
    if record.kind != step.kind:
        yield _cause(step, "kind", "kind", "its kind changed", record.kind, step.kind)
        return
    if record.version != step.version:
        message = f"the code of {step.kind} changed in a way that alters its results"
        yield _cause(step, "version", step.kind, message, record.version, step.version)
    yield from _config(step, record)
    yield from input_causes(step, record, artifacts)
    if identity is not None:
        yield from _environment(step, record.environment.identity, identity)


def upstream_cause(step: Step, upstream: str) -> Cause:
    return _cause(step, "upstream", upstream, f'the stage "{upstream}" before it is stale')


def _config(step: Step, record: Record) -> Iterator[Cause]:
    recorded, now = flatten(record.config), flatten(step.config)
    chosen = flatten(record.chosen).keys() | flatten(step.chosen).keys()
    # A key that only one side knows, at its default, is an option that came or went in an upgrade.
    for key in sorted(chosen | (recorded.keys() & now.keys())):
        if recorded.get(key) != now.get(key):
            message = f'its config key "{key}" changed'
            yield _cause(step, "config", key, message, recorded.get(key), now.get(key))


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in table.items():
        nested = isinstance(value, dict)
        flat.update(flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value})
    return flat


def input_causes(step: Step, record: Record, artifacts: Mapping[str, Artifact]) -> Iterator[Cause]:
    changes = [
        cause
        for role, link in step.inputs.items()
        for cause in _file(
            step, "input", link.source, record.inputs.get(role), artifacts.get(link.source)
        )
    ]
    # One file can be read in several roles.
    yield from {cause.name: cause for cause in changes}.values()
    for role in sorted(record.inputs.keys() - step.inputs.keys()):
        dropped = record.inputs[role]
        message = f'its input "{dropped.name}" is gone, or is no longer read'
        yield _cause(step, "input", dropped.name, message, _digest(dropped), None, dropped.path)


def _outputs(step: Step, record: Record, artifacts: Mapping[str, Artifact]) -> Iterator[Cause]:
    for role, name in step.outputs.items():
        yield from _file(step, "output", name, record.outputs.get(role), artifacts.get(name))


def _file(
    step: Step, kind: CauseKind, name: str, recorded: Artifact | None, now: Artifact | None
) -> Iterator[Cause]:
    if recorded and now and recorded.sha256 == now.sha256:
        return
    if recorded and now:
        change = f"changed{_changed_members(recorded, now)}"
    else:
        change = "is new" if now else "is missing"
    known = now or recorded
    message = f'its {kind} "{name}" {change}'
    path = known.path if known else None
    yield _cause(step, kind, name, message, _digest(recorded), _digest(now), path)


def _changed_members(recorded: Artifact, now: Artifact) -> str:
    before, after = ({(m.name, m.sha256) for m in side.members} for side in (recorded, now))
    names = sorted({name for name, _ in before ^ after})
    return f", in {listed(names, _MEMBERS_NAMED)}" if names else ""


def _environment(step: Step, recorded: Identity, now: Identity) -> Iterator[Cause]:
    if recorded.hardware != now.hardware:
        message = "it was timed on other hardware"
        yield _cause(step, "hardware", "hardware", message, recorded.hardware, now.hardware)
    builds = [side.engine.model_dump() if side.engine else {} for side in (recorded, now)]
    tables: list[tuple[CauseKind, str, Mapping[str, str], Mapping[str, str]]] = [
        ("engine", "the engine's {} changed", builds[0], builds[1]),
        ("variable", "the environment variable {} changed", recorded.variables, now.variables),
        ("program", 'the program "{}" changed', recorded.programs, now.programs),
    ]
    for kind, message, before, after in tables:
        for name in sorted(before.keys() | after.keys()):
            if before.get(name) != after.get(name):
                yield _cause(
                    step, kind, name, message.format(name), before.get(name), after.get(name)
                )


def _digest(artifact: Artifact | None) -> str | None:
    return f"sha256:{artifact.sha256}" if artifact else None


def _cause(
    step: Step,
    kind: CauseKind,
    name: str,
    message: str,
    recorded: Any = None,
    now: Any = None,
    path: str | None = None,
) -> Cause:
    return Cause(
        stage=step.name,
        kind=kind,
        name=name,
        message=message,
        recorded=recorded,
        now=now,
        path=path,
    )
