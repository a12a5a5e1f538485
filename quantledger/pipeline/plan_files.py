"""Which file each name and argument in a plan stands for. No output may lie on another file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.ledger.redact import Redactor
from quantledger.pipeline import hub
from quantledger.pipeline.drafts import OUTPUT_ROLE, Draft
from quantledger.pipeline.locations import LITTER, Location, owner, place, real
from quantledger.pipeline.workspace import WORKSPACE_NAME
from quantledger.schemas.explain import suggest
from quantledger.schemas.plan import FileTable, PlanFile
from quantledger.schemas.protocol import UNKNOWN
from quantledger.stages.base import Stage
from quantledger.stages.command import Command


class PlanFiles:
    def __init__(
        self, written: PlanFile, drafts: Mapping[str, Draft], root: Path, protected: Iterable[Path]
    ) -> None:
        self.root, self.redactor = root, Redactor(root)
        self.inputs: dict[str, Location] = {}
        self.downloads: dict[str, FileTable] = {}
        self.outputs: dict[str, Location] = {}
        self.tables: dict[str, FileTable] = {}
        """Of all three."""
        self.made_by: dict[str, str] = {}
        self._written, self._drafts = written, drafts
        self.output_names = {name: self._name_outputs(name) for name in drafts}
        for name, table in written.inputs.items():
            if name in drafts or name == UNKNOWN:
                raise BadInput(f'inputs.{name}: the name "{name}" is taken.')
            self._add_input(name, table)
        self._owners = self._claim_outputs(protected)
        self._named = {real(location.path): name for name, location in self.inputs.items()}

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
        for role, table in (outputs := self._drafts[stage].outputs).items():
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
                if WORKSPACE_NAME in path.parts[len(self.root.parts) :]:
                    raise BadInput(
                        f'The output {location.shown} of "{name}" lies in the workspace.'
                    )
                taken[path], owners[path] = f'the output of "{name}"', name
                holders |= dict.fromkeys(path.parents, taken[path])
        return owners

    def arguments(self, name: str, stage: Stage) -> dict[str, str]:
        """By role, the files that its command lines name. Each is an input, declared or not."""
        found = {}
        for index, program in enumerate(stage.programs()):
            for role, text in program.possible_paths():
                role, path = f"program[{index}].{role}" if index else role, self.root / text
                if made := owner(place(path), self._owners) or owner(real(path), self._owners):
                    if self.made_by[made] != name:
                        found[role] = made
                elif real(path) in self._named:
                    found[role] = self._named[real(path)]
                elif os.path.isfile(path):  # noqa: PTH113, which raises on a long argument
                    found[role] = self._add_unnamed(path)
        return found

    def _add_unnamed(self, path: Path) -> str:
        name = self.redactor.text(str(path))
        self._add_input(name, FileTable(path=str(path)))
        return name

    def artifacts(self, name: str, where: str, *, several: bool = False) -> list[str]:
        """What a name in the plan stands for."""
        if name in self.tables:
            return [name]
        if name not in self._drafts:
            hint = suggest(name, [*self._written.inputs, *self._drafts])
            raise BadInput(f'{where}: no input or stage is called "{name}".{hint}')
        outputs = list(self.output_names[name].values())
        if not outputs and self._drafts[name].writes_privately and not several:
            return [name]
        if not outputs:
            raise BadInput(f'{where}: the stage "{name}" has no output.')
        if not several:
            raise BadInput(f'{where}: "{name}" has several outputs; name one of {outputs}.')
        return outputs

    def named_or_paths(self, entries: Iterable[str], where: str) -> list[str]:
        names = []
        for entry in entries:
            if entry == UNKNOWN:
                names.append(entry)
            elif entry in self.tables or entry in self._drafts or not (self.root / entry).exists():
                names += self.artifacts(entry, where, several=True)
            else:
                names.append(self._add_unnamed(self.root / entry))
        return names

    def inherit_sides(self, name: str, stage: Stage) -> None:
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
