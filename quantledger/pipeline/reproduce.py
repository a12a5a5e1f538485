"""Runs a receipt's stages again in a clean folder, and compares what comes out."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Literal

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.gates.audit import Audit
from quantledger.gates.freshness import flatten
from quantledger.ledger.redact import SECRET_MARK
from quantledger.pipeline import hub
from quantledger.pipeline.file_checks import Wanted, folder_digests
from quantledger.pipeline.locations import LITTER, Location
from quantledger.pipeline.plan import Plan, validated
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Artifact, Relation
from quantledger.schemas.base import JsonObject, Model
from quantledger.schemas.plan import FileTable
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage
from quantledger.stages.registry import find_kind

_HEADLINE = ("mean_kld", "perplexity", "top1_agreement")


class Reproduced(Model):
    stage: str
    result: Literal["bit-identical", "within tolerance", "different"]
    detail: str
    environment: dict[str, JsonObject]
    """By name, the `recorded` and the `now` value of each thing that differs."""


def recorded_stages(audit: Audit) -> dict[str, Stage]:
    stages = {}
    for step in audit.protocol.steps:
        if audit.causes[step.name]:
            raise Refused(f'The receipt has no fresh record of "{step.name}" to reproduce.')
        if SECRET_MARK in step.model_dump_json():
            raise BadInput(f'"{step.name}" was given a secret, which no receipt holds.')
        for role in step.outputs:
            if role.startswith(("/", "~")) or ".." in PurePosixPath(role).parts:
                raise BadInput(f'"{step.name}" writes {role}, which lies outside its folder.')
        stage = validated(find_kind(step.kind), _at_home(step.config) | step.names, step.name)
        for argument in [word for program in stage.programs() for word in program.argv]:
            if argument.startswith("../"):
                raise BadInput(f'"{step.name}" is given {argument}, which lies outside its folder.')
        if not set(getattr(stage, "edits", {})) <= step.outputs.keys():
            raise BadInput(f'"{step.name}" edits a file that is not among its outputs.')
        stages[step.name] = stage
    return stages


def _at_home(value: Any) -> Any:
    """Records say `~` for the home folder."""
    if isinstance(value, dict):
        return {key: _at_home(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_at_home(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111


@contextmanager
def clean_folder(chosen: Path | None) -> Iterator[Path]:
    """A temporary one lies here and not in /tmp, which is often too small for models."""
    if chosen is None:
        with TemporaryDirectory(prefix=".quantledger-reproduce-", dir=Path.cwd()) as temporary:
            yield Path(temporary).resolve()
        return
    if chosen.exists() and any(chosen.iterdir()):
        raise BadInput(f"{chosen} is not empty.")
    chosen.mkdir(parents=True, exist_ok=True)
    yield chosen.resolve()


def stage_again(audit: Audit, stages: Mapping[str, Stage], source: Path, clean: Path) -> Plan:
    """A plan in the folder `clean`, with the recorded inputs brought in from `source`."""
    inputs, downloads, outputs = {}, {}, {}
    # A program may write to what it is given, so it gets copies.
    copy = any(stage.programs() for stage in stages.values())
    for name, artifact in audit.artifacts.items():
        location = _location(artifact, clean)
        if name in audit.lineage.producer:
            if not audit.lineage.producer[name].private:
                outputs[name] = replace(location, skip=LITTER)
        elif artifact.source and artifact.revision:
            address = hub.Address.parse(artifact.source)
            pinned = f"{hub.SCHEME}{address.repo}@{artifact.revision}/{address.path}".rstrip("/")
            downloads[name] = FileTable(
                path=pinned, side=list(location.side), shards=location.shards
            )
        else:
            _bring(artifact, source, clean, copy)
            inputs[name] = location
    steps = [_as_today(step, stages[step.name]) for step in audit.protocol.steps]
    protocol = audit.protocol.model_copy(update={"steps": steps})
    return Plan(clean, protocol, stages, stages, inputs, downloads, outputs, {}, Limits(), clean)


def _as_today(step: Step, stage: Stage) -> Step:
    return step.model_copy(update={"version": stage.version})


def _location(artifact: Artifact, folder: Path) -> Location:
    location = Location(folder / artifact.path, artifact.path, shards=False)
    if artifact.layout != "group":
        return location
    main, others = location.path.name, [member.name for member in artifact.members[1:]]
    side = tuple(name.removeprefix(main) for name in others if name.startswith(main))
    return replace(location, side=side, shards=len(side) < len(others))


def _bring(artifact: Artifact, source: Path, clean: Path, copy: bool) -> None:
    members = artifact.files()
    found = folder_digests([Wanted(f.name, f.sha256, f.size, True, None) for f in members], source)
    by_digest = {sha256: name for name, sha256 in found.items()}
    for file in members:
        if file.sha256 not in by_digest:
            state = (
                "has other bytes than the recorded ones" if found.get(file.name) else "is missing"
            )
            raise BadInput(
                f"The input {file.name} {state} in {source}. Give its folder with --artifacts."
            )
        original, place = (source / by_digest[file.sha256]).resolve(), clean / file.name
        place.parent.mkdir(parents=True, exist_ok=True)
        if copy:
            files.copy(original, place)
        elif not place.exists():
            place.symlink_to(original)


def compare(recorded: Audit, again: Audit, tolerance: float) -> list[Reproduced]:
    """Other bytes count as within tolerance only if figures measured on them all are."""
    results: dict[str, Reproduced] = {}
    measured: dict[str, list[bool]] = {name: [] for name in recorded.steps}
    for step in reversed(recorded.protocol.steps):
        before = recorded.entries[step.name].record
        if again.causes[step.name]:
            found = Reproduced(
                stage=step.name, result="different", environment={},
                detail=again.causes[step.name][0].message,
            )  # fmt: skip
        else:
            found = _compare_step(
                step, before, again.entries[step.name].record, measured[step.name], tolerance
            )
        results[step.name] = found
        own = [found.result != "different"] if _measures(step) else []
        for link in step.inputs.values():
            if producer := recorded.lineage.producer.get(link.source):
                measured[producer.name] = list(
                    {*measured[producer.name], *own, *measured[step.name]}
                )
    return list(reversed(results.values()))


def _measures(step: Step) -> bool:
    return step.kind == kinds.KLD_SUMMARY or bool(step.sources(Relation.CANDIDATE))


def _compare_step(
    step: Step, before: Record, now: Record, measured: list[bool], tolerance: float
) -> Reproduced:
    digests = [
        {role: out.sha256 for role, out in record.outputs.items()} for record in (before, now)
    ]
    name, gap = max(_gaps(before, now), key=lambda pair: pair[1], default=("", 0.0))
    result: Literal["bit-identical", "within tolerance", "different"] = "within tolerance"
    if digests[0] == digests[1] and before.metrics == now.metrics:
        result, detail = "bit-identical", ""
    elif digests[0] == digests[1] or _measures(step):
        result = result if gap <= tolerance else "different"
        detail = f"{name or 'no figure'} differs by {gap:.2%}; the tolerance is {tolerance:.2%}"
    elif measured and all(measured):
        detail = f"other bytes, but all figures measured after it are within {tolerance:.2%}"
    else:
        result, detail = "different", "its output has other bytes"
    old, new = (
        flatten(record.environment.model_dump(mode="json") | {"stage version": record.version})
        for record in (before, now)
    )
    changed = [key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key)]
    environment: dict[str, JsonObject] = {
        key: {"recorded": old.get(key), "now": new.get(key)} for key in changed
    }
    return Reproduced(stage=step.name, result=result, detail=detail, environment=environment)


def _gaps(before: Record, now: Record) -> Iterator[tuple[str, float]]:
    """The relative difference of each figure."""
    old, new = _figures(before), _figures(now)
    for name in old.keys() | new.keys():
        a, b = old.get(name), new.get(name)
        if a != b and isinstance(a, int | float) and isinstance(b, int | float):
            yield name, abs(a - b) / max(abs(a), abs(b))
        elif a != b:
            yield name, math.inf


def _figures(record: Record) -> dict[str, Any]:
    candidates = record.metrics.get("candidates")
    if not isinstance(candidates, list):
        return flatten(record.metrics)
    tables = [each for each in candidates if isinstance(each, dict)]
    return {f"{key} of {each.get('name')}": each.get(key) for each in tables for key in _HEADLINE}
