"""Resolves a plan into ordered steps. Every mistake in it is caught here, before anything runs."""

from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.gates.lineage import Lineage
from quantledger.pipeline import hub
from quantledger.pipeline.drafts import OUTPUT_ROLE, Draft, draft
from quantledger.pipeline.gate_tables import checked_gates
from quantledger.pipeline.links import declared_provenance, link_command, stage_links
from quantledger.pipeline.matrix import expand_matrices
from quantledger.pipeline.order import ordered
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.plan_files import PlanFiles
from quantledger.pipeline.scorings import bind_to_choices
from quantledger.pipeline.settings import plan_settings
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.explain import suggest, validated
from quantledger.schemas.plan import PlanFile
from quantledger.schemas.protocol import Link, Protocol, Provenance, Step
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage
from quantledger.stages.command import Command

_Links = dict[str, Link]


def resolve(document: Mapping[str, Any], root: Path, protected: Iterable[Path] = ()) -> Plan:
    """`document` is a plan as TOML would give it. No output may take a `protected` path."""
    written, cells = expand_matrices(validated(PlanFile, document))
    drafts = {name: draft(name, table, written) for name, table in written.stages.items()}
    files = PlanFiles(written, drafts, root.resolve(), protected)
    stages, links = _link(drafts, files)
    declared = declared_provenance(drafts, files)
    required = _requirements(written)
    needs = {
        name: _stages_behind(links[name], declared, files, stages) + required[name]
        for name in stages
    }

    lineage = Lineage([], declared)
    steps, workers = {}, {}
    for name in ordered(needs):
        for part, worker in stages[name].steps(name, lineage).items():
            reads = links[name] if isinstance(worker, Command) else _step_links(name, worker, files)
            steps[part], workers[part] = _step(part, worker, reads, files), worker
            lineage.add(steps[part])
        files.inherit_sides(name, workers[name])
    paths = {name: table.path for name, table in files.tables.items()}
    in_order = _in_order(bind_to_choices(steps, lineage, paths), lineage, required)

    gates = checked_gates(written.gates, in_order, files.redactor)
    release = _release(written, in_order, files)
    settings = files.redactor.value(plan_settings(written, stages, declared, gates, release))
    published = {name: files.tables[name].published for name in files.outputs}
    return Plan(
        root=files.root,
        protocol=Protocol(
            steps=in_order, declared=declared, gates=gates, release=release, settings=settings
        ),
        written=stages,
        stages=workers,
        inputs=files.inputs,
        downloads=files.downloads,
        outputs=files.outputs,
        published={name: hub.Address.parse(at).text for name, at in published.items() if at},
        limits=Limits(**dict(written.limits)),
        out=files.root / written.out,
        qualifications=required,
        has_matrix=bool(cells),
        budget=written.budget,
    )


def _link(
    drafts: Mapping[str, Draft], files: PlanFiles
) -> tuple[dict[str, Stage], dict[str, _Links]]:
    stages: dict[str, Stage] = {}
    links = {}
    for name, each in drafts.items():
        if isinstance(stage := each.stage, Command):
            stages[name], links[name] = link_command(name, stage, each.calibration or [], files)
        else:
            stages[name], links[name] = stage, stage_links(name, stage, files)
    return stages, links


def _requirements(written: PlanFile) -> dict[str, list[str]]:
    for name, table in written.stages.items():
        for absent in set(table.requires) - written.stages.keys():
            hint = suggest(absent, written.stages)
            raise BadInput(f'stages.{name}.requires: no stage is called "{absent}".{hint}')
    return {name: table.requires for name, table in written.stages.items()}


def _stages_behind(
    links: _Links, declared: Mapping[str, Provenance], files: PlanFiles, stages: Container[str]
) -> list[str]:
    """Those that make these artifacts, or what they are declared to derive from."""
    lineage = Lineage([], declared)
    names = [name for link in links.values() for name in lineage.line(link.source)]
    return [maker for name in names if (maker := files.made_by.get(name, name)) in stages]


def _step_links(stage: str, worker: Stage, files: PlanFiles) -> _Links:
    arguments = files.arguments(stage, worker).items()
    return worker.links() | {
        role: Link(source=file, relation=Relation.DATA) for role, file in arguments
    }


def _step(name: str, worker: Stage, links: _Links, files: PlanFiles) -> Step:
    naming, redacted = set(worker.relations()), files.redactor.value
    outputs = files.output_names.get(name)
    return Step(
        name=name,
        kind=worker.kind,
        version=worker.version,
        config=redacted(worker.model_dump(mode="json", exclude=naming)),
        chosen=redacted(worker.model_dump(mode="json", exclude=naming, exclude_defaults=True)),
        names=redacted(worker.model_dump(mode="json", include=naming)),
        inputs=links,
        outputs=outputs or ({} if worker.suffix is None else {OUTPUT_ROLE: name}),
        private=not outputs,
    )


def _in_order(
    steps: Mapping[str, Step], lineage: Lineage, required: Mapping[str, list[str]]
) -> list[Step]:
    needs = {
        name: [maker.name for maker in lineage.makers(step)] + required[step.stage]
        for name, step in steps.items()
    }
    # Overlap is quick to find, and best known before hours of work on the wrong text.
    first = [name for name, step in steps.items() if step.kind == kinds.OVERLAP]
    return [steps[name] for name in ordered(needs, first)]


def _release(written: PlanFile, steps: list[Step], files: PlanFiles) -> list[str]:
    if written.release is not None:
        return [
            artifact
            for name in written.release
            for artifact in files.artifacts(name, "release", several=True)
        ]
    examined = [name for step in steps for name in step.examined()]
    # A step that writes nothing only looks at what it reads.
    reads = [(link.source, step) for step in steps if step.outputs for link in step.inputs.values()]
    consumed = {name for name, step in reads if name not in step.examined()}
    candidates = dict.fromkeys([*files.outputs, *examined])
    return [name for name in candidates if name in files.tables and name not in consumed]
