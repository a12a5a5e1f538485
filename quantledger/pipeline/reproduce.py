"""Makes a plan that runs a receipt's stages again in a clean folder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.gates.audit import Audit
from quantledger.ledger.redact import SECRET_MARK
from quantledger.pipeline import hub
from quantledger.pipeline.arms import ARM_KEY
from quantledger.pipeline.file_checks import Wanted, folder_digests
from quantledger.pipeline.locations import LITTER, Location
from quantledger.pipeline.plan import Plan
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.explain import validated
from quantledger.schemas.plan import FileTable
from quantledger.schemas.protocol import Step
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage
from quantledger.stages.registry import find_kind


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
        config = {key: _at_home(value) for key, value in step.config.items() if key != ARM_KEY}
        stage = validated(find_kind(step.kind), config | step.names, step.name)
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
    # A lock pins the machine too, and running on another is the point.
    protocol = audit.protocol.model_copy(update={"steps": steps, "lock": None, "arm": None})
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
