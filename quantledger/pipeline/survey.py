"""Compares a plan with today's files and the ledger. It runs nothing and moves nothing."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import PurePosixPath

from quantledger.errors import BadInput
from quantledger.gates.audit import Audit, stale_upstream
from quantledger.gates.freshness import own_causes
from quantledger.gates.lineage import Lineage
from quantledger.ledger.keys import recipe_of
from quantledger.pipeline import hub
from quantledger.pipeline.downloads import Downloads
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.machine import Machine
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.scorings import count_scorings
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.gates import Cause
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Entry, Record

_RESULTS_TRIED = 64


@dataclass(frozen=True)
class Standing:
    """Where one step stands. It is fresh if there are no causes."""

    causes: list[Cause]
    entry: Entry | None
    """Its fresh record, or else the nearest one."""
    same_work: list[Record]
    """If it is stale: earlier results of this very work, whose outputs are not in place."""


class Survey:
    def __init__(self, plan: Plan, workspace: Workspace, machine: Machine | None) -> None:
        """With no machine, records are taken with whatever engine and programs they had."""
        self.plan, self.workspace = plan, workspace
        self.machine = machine or Machine(plan.root, workspace.cache)
        self.lineage = Lineage(plan.protocol.steps, plan.protocol.declared)
        self.downloads = Downloads(plan, workspace)
        self._on_this_machine = machine is not None
        self._causes: dict[str, list[Cause]] = {}
        self._entries: dict[str, Entry] = {}
        self._hub_digests: dict[str, dict[str, str | None]] = {}
        self.artifacts = describe({**plan.inputs, **plan.outputs}, workspace.cache)
        self.artifacts |= self.downloads.last_known()

    def gather_inputs(self) -> None:
        """Before work starts: refuse a missing input, and bring the downloads up to date."""
        for name, location in self.plan.inputs.items():
            if name not in self.artifacts:
                absent = next(
                    (part for part in location.parts() if not part.exists()), location.path
                )
                raise BadInput(f"{absent} does not exist.")
        for name in self.plan.downloads:
            self.artifacts[name] = self.downloads.current(name, self.artifacts.get(name))

    def assess_all(self) -> dict[str, Standing]:
        return {step.name: self.assess(step) for step in self.plan.protocol.steps}

    def audit(self) -> Audit:
        """Of the steps as they were last assessed."""
        audit = Audit(self.plan.protocol, dict(self.artifacts), dict(self._entries))
        return replace(audit, scorings=count_scorings(audit, self.workspace.ledger))

    def assess(self, step: Step) -> Standing:
        """The steps before it must have been assessed."""
        for name in step.outputs.values():
            self.artifacts.pop(name, None)
        if not step.private:
            places = {name: self.plan.outputs[name] for name in step.outputs.values()}
            self.artifacts |= describe(places, self.workspace.cache)
        identity = (
            self.machine.identity(self.plan.stages[step.name]) if self._on_this_machine else None
        )
        compared: list[tuple[Entry, list[Cause], dict[str, Artifact]]] = []
        same_work = []
        for entry in self._candidates(step):
            elsewhere = self._held_elsewhere(step, entry.record)
            today = ChainMap(elsewhere, self.artifacts)
            compared.append((entry, own_causes(step, entry.record, today, identity), elsewhere))
            if not compared[-1][1]:
                break
            if all(cause.kind == "output" for cause in compared[-1][1]):
                same_work.append(entry.record)
        nearest, causes = None, own_causes(step, None, {})
        if compared:
            nearest, causes, elsewhere = compared[0] if compared[-1][1] else compared[-1]
            self.artifacts |= elsewhere
            self._entries[step.name] = nearest
        self._causes[step.name] = causes + stale_upstream(step, self.lineage, self._causes)
        return Standing(self._causes[step.name], nearest, same_work if causes else [])

    def recipe(self, step: Step) -> str | None:
        """None while an input is missing."""
        if any(link.source not in self.artifacts for link in step.inputs.values()):
            return None
        return recipe_of(
            step, {role: self.artifacts[link.source] for role, link in step.inputs.items()}
        )

    def result_location(self, step: Step, key: str) -> Location:
        """Of a step whose output stays in the workspace."""
        name = f"{step.kind}{self.plan.stages[step.name].suffix}"
        return Location(self.workspace.results / key / name, name)

    def _candidates(self, step: Step) -> Iterator[Entry]:
        """The records that could stand for the step, or explain why none does; best first."""
        ledger = self.workspace.ledger
        if recipe := self.recipe(step):
            yield from islice(ledger.results(recipe), _RESULTS_TRIED)
            if attempt := ledger.last_attempt(recipe):
                yield attempt
                return
        if result := ledger.last_result(step.name):
            yield result
        yield from islice(ledger.history(step.name), 1)

    def _held_elsewhere(self, step: Step, record: Record) -> dict[str, Artifact]:
        """The record's outputs that need not be at their path: private or published ones."""
        held = {}
        for role, name in step.outputs.items():
            output = record.outputs.get(role)
            if output and step.private:
                held[name] = output
            elif output and name in self.plan.published and self._is_published(name, output):
                where = {"path": self.plan.outputs[name].shown, "source": self.plan.published[name]}
                held[name] = output.model_copy(update=where)
        return held

    def _is_published(self, name: str, output: Artifact) -> bool:
        location = self.plan.outputs[name]
        if any(part.exists() for part in location.parts()):
            return False
        address = hub.Address.parse(self.plan.published[name])
        if address.text not in self._hub_digests:
            self._hub_digests[address.text] = {}
            with suppress(hub.NotOnHub):
                self._hub_digests[address.text] = hub.hub_digests(address)
        at = address.path or PurePosixPath(location.shown).name
        on_hub = self._hub_digests[address.text]
        return all(on_hub.get(file.name) == file.sha256 for file in output.files(at))
