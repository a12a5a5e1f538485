"""Brings every step of a plan up to date, doing as little work as it can."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from quantledger.errors import BadInput, QuantledgerError, StageFailed
from quantledger.pipeline import admission
from quantledger.pipeline.drafts import OUTPUT_ROLE
from quantledger.pipeline.freezing import adopt_lock, refuse_drift
from quantledger.pipeline.journal import recover
from quantledger.pipeline.locations import Location, describe, place
from quantledger.pipeline.machine import Machine
from quantledger.pipeline.observer import Action, Observer
from quantledger.pipeline.outputs import replaceable, restore
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.quiet import INSIDE_A_STAGE
from quantledger.pipeline.survey import Standing, Survey
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.artifact import Relation
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

_TRIES_UNDER_PRESSURE = 3


@dataclass
class Run:
    """`Run(...).go()` runs what is stale. A step that fails stops only the steps after it."""

    plan: Plan
    workspace: Workspace
    observer: Observer = field(default_factory=Observer)
    threads: int | None = None
    jobs: int | None = None
    """How many steps may run at once: by default one, or one for each worker of a cluster."""
    cluster: str | None = None
    always: bool = False
    """Run each step even if it is fresh."""

    actions: dict[str, Action] = field(init=False, default_factory=dict)
    errors: dict[str, QuantledgerError] = field(init=False, default_factory=dict)
    _unsettled: bool = field(init=False, default=True)

    def go(self) -> Survey:
        """Failures are left in `errors`, but bad input is raised at once, outside a matrix."""
        self._recover()
        with closing(self.machine()) as machine:
            self.survey = survey = Survey(self.plan, self.workspace, machine)
            survey.gather_inputs()
            refuse_drift(survey)
            adopt_lock(self.plan, self.workspace)
            self._standings = survey.assess_all()
            stale = [step for step in self.plan.protocol.steps if self._standings[step.name].causes]
            if stale or self.always:
                self._check_before_work(stale)
                if (slots := self.jobs or machine.slots()) > 1:
                    from quantledger.pipeline.parallel import run_in_parallel

                    run_in_parallel(self, slots, budget_applies=self.cluster is None)
                # A deleted output that is rebuilt with other bytes makes its earlier readers stale.
                while self._unsettled:
                    self._unsettled = False
                    for step in self.plan.protocol.steps:
                        self._settle(step)
                self._standings = survey.assess_all()
        for step in self.plan.protocol.steps:
            if step.name not in self.actions:
                self._report(step, "reused")
        return survey

    def go_one(self, name: str) -> None:
        """One step of a run that another process leads, and has made the checks for."""
        with closing(self.machine()) as machine:
            self.survey = Survey(self.plan, self.workspace, machine)
            self._standings = self.survey.assess_all()
            self._settle(next(step for step in self.plan.protocol.steps if step.name == name))

    def for_another_process(self) -> Callable[..., "Run"]:
        return partial(Run, self.plan, threads=self.threads, cluster=self.cluster)

    def machine(self) -> Machine:
        if self.cluster is None:
            return Machine(self.plan.root, self.workspace.cache, self.threads)
        from quantledger.pipeline.cluster import Cluster

        return Cluster(self.plan.root, self.workspace.cache, self.threads, self.cluster)

    def failure(self) -> QuantledgerError | None:
        """All of its errors as one, with the gravest exit status among them."""
        if not self.errors:
            return None
        gravest = max(self.errors.values(), key=lambda error: error.exit_status)
        return type(gravest)(
            "\n".join(f"{name} failed. {error}" for name, error in self.errors.items())
        )

    def raise_failure(self) -> None:
        if error := self.failure():
            raise error

    def output_path(self, name: str) -> Path:
        """Of an artifact, rebuilt if it has been deleted."""
        location = self._at_hand(name)
        if location is None:
            raise next(iter(self.errors.values()), StageFailed(f'"{name}" could not be rebuilt.'))
        return location.path

    def needs(self, step: Step) -> list[str]:
        return [maker.name for maker in self.survey.lineage.makers(step)] + self.plan.requires(step)

    def reassess(self, step: Step) -> Standing:
        self._standings[step.name] = standing = self.survey.assess(step)
        return standing

    def has_work(self, step: Step) -> bool:
        causes = self.reassess(step).causes
        blocked = step.name in self.errors or any(cause.kind == "upstream" for cause in causes)
        return bool(causes) and not blocked

    def fail(self, step: Step, error: QuantledgerError) -> None:
        if isinstance(error, BadInput) and not self.plan.has_matrix:
            raise error
        self.errors[step.name] = error
        self.actions[step.name] = "failed"

    def _recover(self) -> None:
        for entry in recover(self.workspace):
            if entry.record.outcome == "interrupted":
                self.observer.note(
                    f'An earlier run of "{entry.record.stage}" was killed; it is undone.'
                )

    def _check_before_work(self, stale: list[Step]) -> None:
        paths = {name: location.path for name, location in self.plan.inputs.items()}
        for step in stale:
            for name in [] if step.private else step.outputs.values():
                with self._holding(step):
                    replaceable(self.plan.outputs[name], self.workspace)
        for name, step in {step.stage: step for step in stale[::-1]}.items():
            try:
                self.plan.written[name].check(paths)
            except BadInput as error:
                self.fail(step, error)

    def _note_wait(self, step: Step) -> None:
        if INSIDE_A_STAGE in os.environ:
            raise BadInput(
                f'"{step.name}" writes what another stage does, perhaps the one that started it.'
            )
        self.observer.note(f'Waiting for another run of "{step.name}".')

    @contextmanager
    def _holding(self, step: Step, *more_locks: str) -> Iterator[None]:
        """No other run writes its outputs meanwhile, and one that died doing so is undone."""
        places = [] if step.private else [self.plan.outputs[name] for name in step.outputs.values()]
        locks = [*more_locks, *(str(place(each.path)) for each in places)]
        with self.workspace.locked(locks, partial(self._note_wait, step)):
            self._recover()
            yield

    def _verdict(self, step: Step, needed: bool) -> Action | None:
        """What is left to say of a step, or None if it has to be brought about."""
        causes = self.reassess(step).causes
        if any(cause.kind == "upstream" for cause in causes):
            return "skipped"
        return None if causes or self.always or (needed and not self._on_disk(step)) else "reused"

    def _settle(self, step: Step, *, needed: bool = False) -> None:
        """`needed`: its outputs must be on this disk, and not only on record."""
        action = self._verdict(step, needed)
        if step.name in self.errors:
            return None
        if action or (not self.always and self._restored(step)):
            return self._report(step, action or "restored")
        inputs = {}
        for link in step.inputs.values():
            if link.relation != Relation.SUBJECT:
                if (location := self._at_hand(link.source)) is None:
                    return self._report(step, "skipped")
                inputs[link.source] = location
        with self._holding(step, str(self.survey.recipe(step))):
            if action := self._verdict(step, needed):
                return self._report(step, action)
            return self._execute(step, inputs)

    def _restored(self, step: Step) -> bool:
        if step.private or not self._standings[step.name].same_work:
            return False
        locations = {role: self.plan.outputs[name] for role, name in step.outputs.items()}
        with self._holding(step):
            records = self.reassess(step).same_work
            back = any(restore(r, locations, self.workspace, self.plan.root) for r in records)
            return back and not self.reassess(step).causes

    def _execute(self, step: Step, inputs: dict[str, Location]) -> None:
        from quantledger.pipeline.executor import Execution

        for _ in range(_TRIES_UNDER_PRESSURE):
            try:
                admission.require_qualified(step, self.survey, self._standings)
                limits = admission.within_budget(self.plan, self.workspace)
            except QuantledgerError as refusal:
                return self.fail(step, refusal)
            self.observer.started(step)
            executed = Execution(step, inputs, self.survey).run(limits, self.observer)
            if not executed.worth_retrying:
                break
            self.observer.note(f'"{step.name}" gave way to memory pressure from other programs.')
        self.reassess(step)
        self._report(step, "failed" if executed.error else "ran", executed.record)
        return self.fail(step, executed.error) if executed.error else None

    def _at_hand(self, name: str) -> Location | None:
        """Where an artifact can be read. It is downloaded or rebuilt if it has to be."""
        if name in self.plan.inputs:
            return self.plan.inputs[name]
        known = self.survey.artifacts[name]
        if name in self.plan.downloads:
            return self.survey.downloads.location(name, known)
        producer = self.survey.lineage.producer[name]
        if not self._on_disk(producer):
            self._settle(producer, needed=True)
            if self._standings[producer.name].causes or not self._on_disk(producer):
                return None
            self._unsettled |= self.survey.artifacts[name].sha256 != known.sha256
        return self._locations(producer)[name]

    def _locations(self, step: Step) -> dict[str, Location]:
        entry = self._standings[step.name].entry
        if step.private and entry:
            return {step.outputs[OUTPUT_ROLE]: self.survey.result_location(step, entry.record.key)}
        return {name: self.plan.outputs[name] for name in step.outputs.values()}

    def _on_disk(self, step: Step) -> bool:
        found = describe(self._locations(step), self.workspace.cache)
        return all(
            name in found and found[name].sha256 == self.survey.artifacts[name].sha256
            for name in step.outputs.values()
        )

    def _report(self, step: Step, action: Action, record: Record | None = None) -> None:
        if action == "reused" and step.name in self.actions:
            return
        self.actions[step.name] = action
        entry = self._standings[step.name].entry
        self.observer.settled(step, action, record or (entry.record if entry else None))
