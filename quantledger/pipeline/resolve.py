"""Resolves a plan into ordered steps. Every mistake in it is caught here, before anything runs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.gates.lineage import Lineage
from quantledger.ledger.redact import Redactor
from quantledger.pipeline import hub
from quantledger.pipeline.drafts import OUTPUT_ROLE, Draft, draft, owner
from quantledger.pipeline.gate_tables import checked_gates
from quantledger.pipeline.locations import LITTER, Location, companions
from quantledger.pipeline.matrix import expand_matrices
from quantledger.pipeline.order import ordered
from quantledger.pipeline.plan import Plan, validated
from quantledger.pipeline.scorings import bind_to_choices
from quantledger.pipeline.settings import plan_settings
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.explain import suggest
from quantledger.schemas.plan import FileTable, PlanFile
from quantledger.schemas.protocol import UNKNOWN, Link, Protocol, Provenance, Step
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Stage
from quantledger.stages.command import Command


def resolve(document: Mapping[str, Any], root: Path, protected: Iterable[Path] = ()) -> Plan:
    """`document` is a plan as TOML would give it. No output may take a `protected` path."""
    written, cells = expand_matrices(validated(PlanFile, document))
    return replace(_Resolver(written, root.resolve()).plan(protected), has_matrix=bool(cells))


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def place(path: Path) -> Path:
    """Where the name itself lies, even if it is a link."""
    return Path(os.path.normpath(real(path.parent) / path.name))


class _Resolver:
    def __init__(self, written: PlanFile, root: Path) -> None:
        self.written, self.root = written, root
        self.redactor = Redactor(root)
        self.inputs: dict[str, Location] = {}
        self.downloads: dict[str, FileTable] = {}
        self.outputs: dict[str, Location] = {}
        self.tables: dict[str, FileTable] = {}
        self.declared: dict[str, Provenance] = {}
        self.made_by: dict[str, str] = {}
        self.drafts = {name: draft(name, table, written) for name, table in written.stages.items()}
        self.output_names = {name: self._name_outputs(name) for name in self.drafts}

    def plan(self, protected: Iterable[Path]) -> Plan:
        for name, table in self.written.inputs.items():
            if name in self.drafts or name == UNKNOWN:
                raise BadInput(f'inputs.{name}: the name "{name}" is taken.')
            self._add_input(name, table)
        self.owners = self._claim_outputs(protected)
        self.named = {real(location.path): name for name, location in self.inputs.items()}
        links = {name: self._links(name, each) for name, each in self.drafts.items()}
        self._declare_provenance()
        steps, stages = self._expand(links)
        gates, release = (
            checked_gates(self.written.gates, steps, self.redactor),
            self._release(steps),
        )
        written = {name: each.stage for name, each in self.drafts.items()}
        settings = self.redactor.value(
            plan_settings(self.written, written, self.declared, gates, release)
        )
        protocol = Protocol(
            steps=steps, declared=self.declared, gates=gates, release=release, settings=settings
        )
        published = {
            name: t.published for name in self.outputs if (t := self.tables[name]).published
        }
        return Plan(
            root=self.root,
            protocol=protocol,
            written=written,
            stages=stages,
            inputs=self.inputs,
            downloads=self.downloads,
            outputs=self.outputs,
            published={name: hub.Address.parse(str(text)).text for name, text in published.items()},
            limits=Limits(**dict(self.written.limits)),
            out=self.root / self.written.out,
            qualifications={name: table.requires for name, table in self.written.stages.items()},
            budget=self.written.budget,
        )

    def _add_input(self, name: str, table: FileTable) -> None:
        self.tables[name] = table
        if table.path.startswith(hub.SCHEME):
            hub.Address.parse(table.path)
            self.downloads[name] = table
        else:
            self.inputs[name] = Location.of(table, self.root)

    def _name_outputs(self, stage: str) -> dict[str, str]:
        """From role to artifact name: the stage's own name, or `stage:path` if it has several."""
        names = {}
        for role, table in (outputs := self.drafts[stage].outputs).items():
            role = self.redactor.text(role)
            names[role] = name = stage if len(outputs) == 1 else f"{stage}:{role}"
            self.tables[name], self.made_by[name] = table, stage
            self.outputs[name] = replace(Location.of(table, self.root), skip=LITTER)
        return names

    def _claim_outputs(self, protected: Iterable[Path]) -> dict[Path, str]:
        """Refuse outputs that lie on, in or around an input or each other. Return their owners."""
        taken = {real(path): "the plan" for path in protected}
        for name, location in self.inputs.items():
            paths = [*map(real, location.parts()), *map(place, location.parts())]
            taken |= dict.fromkeys(paths, f'the input "{name}"')
        holders = {folder: what for path, what in taken.items() for folder in path.parents}
        holders |= dict.fromkeys([self.root, *self.root.parents], "the project folder")
        owners = {}
        for name, location in self.outputs.items():
            for path in map(place, location.parts()):
                if clash := owner(path, taken) or holders.get(path):
                    raise BadInput(
                        f'The output {location.shown} of "{name}" would overwrite {clash}.'
                    )
                if ".quantledger" in path.parts[len(self.root.parts) :]:
                    raise BadInput(
                        f'The output {location.shown} of "{name}" lies in the workspace.'
                    )
                taken[path], owners[path] = f'the output of "{name}"', name
                holders |= dict.fromkeys(path.parents, taken[path])
        return owners

    def _arguments(self, name: str, stage: Stage) -> dict[str, str]:
        """By role, the files that its command lines name. Each is an input, declared or not."""
        found = {}
        for index, program in enumerate(stage.programs()):
            for role, text in program.possible_paths():
                role, path = f"program[{index}].{role}" if index else role, self.root / text
                if made := owner(place(path), self.owners) or owner(real(path), self.owners):
                    if self.made_by[made] != name:
                        found[role] = made
                elif real(path) in self.named:
                    found[role] = self.named[real(path)]
                elif os.path.isfile(path):  # noqa: PTH113, which raises on a long argument
                    found[role] = self._add_unnamed(path)
        return found

    def _add_unnamed(self, path: Path) -> str:
        name = self.redactor.text(str(path))
        self._add_input(name, FileTable(path=str(path)))
        return name

    def _artifacts(self, name: str, where: str, *, several: bool = False) -> list[str]:
        """What a name in the plan stands for."""
        if name in self.tables:
            return [name]
        if name not in self.drafts:
            hint = suggest(name, [*self.written.inputs, *self.drafts])
            raise BadInput(f'{where}: no input or stage is called "{name}".{hint}')
        outputs = list(self.output_names[name].values())
        if not outputs and self.drafts[name].writes_privately and not several:
            return [name]
        if not outputs:
            raise BadInput(f'{where}: the stage "{name}" has no output.')
        if not several:
            raise BadInput(f'{where}: "{name}" has several outputs; name one of {outputs}.')
        return outputs

    def _named_or_paths(self, entries: Iterable[str], where: str) -> list[str]:
        names = []
        for entry in entries:
            if entry == UNKNOWN:
                names.append(entry)
            elif entry in self.tables or entry in self.drafts or not (self.root / entry).exists():
                names += self._artifacts(entry, where, several=True)
            else:
                names.append(self._add_unnamed(self.root / entry))
        return names

    def _declare_provenance(self) -> None:
        """Every model that we do not make ourselves gets an entry, so that its silence shows."""
        used_as_model = {
            link.source
            for each in self.drafts.values()
            if not isinstance(each.stage, Command)
            for link in each.stage.links().values()
            if link.relation in (Relation.WEIGHTS, Relation.CANDIDATE)
        }
        for name, table in list(self.tables.items()):
            maker = self.drafts[self.made_by[name]] if name in self.made_by else None
            calibration = table.calibration
            if maker is None:
                foreign = name in used_as_model or table.path.lower().endswith(".gguf")
            elif foreign := isinstance(maker.stage, Command):
                calibration = maker.calibration if calibration is None else calibration
            elif calibration is None:
                calibration = [] if table.derived_from else None
            if foreign or table.derived_from or calibration is not None:
                self.declared[name] = Provenance(
                    derived_from=self._named_or_paths(table.derived_from, f"{name}.derived_from"),
                    calibration=calibration
                    and self._named_or_paths(calibration, f"{name}.calibration"),
                )

    def _links(self, name: str, each: Draft) -> dict[str, Link]:
        where = f"stages.{name}"
        if not isinstance(each.stage, Command):
            for role, link in each.stage.links().items():
                self._artifacts(link.source, f"{where}.{role}")
                table = self.tables.get(link.source)
                partial = table and not table.shards and companions(Path(table.path).name, (), True)
                if partial and link.relation not in (Relation.DATA, Relation.SUBJECT):
                    raise BadInput(
                        f'{where}.{role}: "{link.source}" has shards = false, so the other shards'
                        " would be read without being hashed."
                    )
            return each.stage.links()
        calibration = self._named_or_paths(each.calibration or [], f"{where}.calibration")
        for source in each.stage.edits.values():
            self._artifacts(source, f"{where}.edits")
        read = [
            artifact
            for source in each.stage.inputs
            for artifact in self._artifacts(source, f"{where}.inputs", several=True)
        ]
        arguments = self._arguments(name, each.stage)
        known = {*read, *arguments.values(), UNKNOWN}
        read += [source for source in calibration if source not in known]
        # By path, so that neither their names nor their order in the plan is part of the key.
        read = sorted(set(read), key=lambda source: (self.tables[source].path, source))
        each.stage = each.stage.model_copy(update={"inputs": read})
        sources = {role: link.source for role, link in each.stage.links().items()} | arguments
        return {
            self.redactor.text(role): Link(
                source=source,
                relation=Relation.CALIBRATION if source in calibration else Relation.WEIGHTS,
            )
            for role, source in sources.items()
        }

    def _expand(self, links: Mapping[str, dict[str, Link]]) -> tuple[list[Step], dict[str, Stage]]:
        lineage = Lineage([], self.declared)
        steps, stages = {}, {}
        required = {name: table.requires for name, table in self.written.stages.items()}
        for name, stage_names in required.items():
            for absent in set(stage_names) - self.drafts.keys():
                raise BadInput(
                    f'stages.{name}.requires: no stage is called "{absent}".'
                    f"{suggest(absent, self.drafts)}"
                )
        needs = {
            name: self._makers(reads.values()) + required[name] for name, reads in links.items()
        }
        for name in ordered(needs):
            for step_name, stage in self.drafts[name].stage.steps(name, lineage).items():
                reads = links[name]
                if not isinstance(stage, Command):
                    files = self._arguments(name, stage).items()
                    reads = stage.links() | {
                        role: Link(source=file, relation=Relation.DATA) for role, file in files
                    }
                stages[step_name] = stage
                steps[step_name] = step = self._step(step_name, stage, reads)
                lineage.add(step)
            self._inherit_sides(name, stages[name])
        steps = bind_to_choices(
            steps, lineage, {name: table.path for name, table in self.tables.items()}
        )
        producers = {name: step.name for name, step in lineage.producer.items()}
        needs = {
            name: [
                producers[link.source] for link in step.inputs.values() if link.source in producers
            ]
            + required[name.partition("/")[0]]
            for name, step in steps.items()
        }
        # Overlap is quick to find, and best known before hours of work on the wrong text.
        first = [name for name, step in steps.items() if step.kind == kinds.OVERLAP]
        return [steps[name] for name in ordered(needs, first)], stages

    def _makers(self, links: Iterable[Link]) -> list[str]:
        """The stages behind these artifacts, through what is declared of them too."""
        declared = Lineage([], self.declared)
        names = [name for link in links for name in declared.line(link.source)]
        makers = [self.made_by.get(name, name) for name in names]
        return [name for name in makers if name in self.drafts]

    def _step(self, name: str, stage: Stage, links: dict[str, Link]) -> Step:
        naming = set(stage.relations())
        outputs = self.output_names.get(name)
        return Step(
            name=name,
            kind=stage.kind,
            version=stage.version,
            config=self.redactor.value(stage.model_dump(mode="json", exclude=naming)),
            chosen=self.redactor.value(
                stage.model_dump(mode="json", exclude=naming, exclude_defaults=True)
            ),
            names=self.redactor.value(stage.model_dump(mode="json", include=naming)),
            inputs=links,
            outputs=outputs or ({} if stage.suffix is None else {OUTPUT_ROLE: name}),
            private=not outputs,
        )

    def _inherit_sides(self, name: str, stage: Stage) -> None:
        copies = (
            {OUTPUT_ROLE: stage.sides_from()} if not isinstance(stage, Command) else stage.edits
        )
        for role, source in copies.items():
            output = self.output_names[name].get(self.redactor.text(role))
            if output and source in self.tables:
                side = (
                    self.outputs[source].side
                    if source in self.outputs
                    else self.tables[source].side
                )
                merged = dict.fromkeys([*self.outputs[output].side, *side])
                self.outputs[output] = replace(self.outputs[output], side=tuple(merged))

    def _release(self, steps: list[Step]) -> list[str]:
        if self.written.release is not None:
            named = self.written.release
            return [a for name in named for a in self._artifacts(name, "release", several=True)]
        examined = [name for step in steps for name in step.examined()]
        # A step that writes nothing only looks at what it reads.
        reads = [
            (link.source, step) for step in steps if step.outputs for link in step.inputs.values()
        ]
        consumed = {name for name, step in reads if name not in step.examined()}
        files = dict.fromkeys([*self.outputs, *examined])
        return [name for name in files if name in self.tables and name not in consumed]
