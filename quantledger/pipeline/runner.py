"""Brings every step of a plan up to date, doing as little work as it can."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from quantledger.errors import BadInput, QuantledgerError, StageFailed
from quantledger.pipeline.drafts import OUTPUT_ROLE
from quantledger.pipeline.journal import recover
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.observer import Action, Observer
from quantledger.pipeline.outputs import replaceable, restore
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.survey import Standing, Survey
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.artifact import Relation
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

_TRIES_UNDER_PRESSURE = 3
_HEADROOM_WAIT_SECONDS = 60


@dataclass
class Run:
    """`Run(...).go()` runs what is stale. A step that fails stops only the steps after it."""

    plan: Plan
    workspace: Workspace
    observer: Observer = field(default_factory=Observer)
    threads: int | None = None
    always: bool = False
    """Run each step even if it is fresh."""

    actions: dict[str, Action] = field(init=False, default_factory=dict)
    errors: dict[str, QuantledgerError] = field(init=False, default_factory=dict)

    def go(self) -> Survey:
        """Raises BadInput at once. Other failures are left in `errors`."""
        self._recover()
        self.survey = survey = Survey(self.plan, self.workspace, on_this_machine=True)
        for name, location in self.plan.inputs.items():
            if name not in survey.artifacts:
                absent = next(
                    (part for part in location.parts() if not part.exists()), location.path
                )
                raise BadInput(f"{absent} does not exist.")
        for name in self.plan.downloads:
            survey.artifacts[name] = survey.downloads.current(name, survey.artifacts.get(name))
        self._standings = survey.assess_all()
        stale = [step for step in self.plan.protocol.steps if self._standings[step.name].causes]
        if stale or self.always:
            self._check_before_work(stale)
            # A deleted output that is rebuilt with other bytes makes its earlier readers stale.
            self._unsettled = True
            while self._unsettled:
                self._unsettled = False
                for step in self.plan.protocol.steps:
                    self._settle(step)
            self._standings = survey.assess_all()
        for step in self.plan.protocol.steps:
            if step.name not in self.actions:
                self._report(step, "reused")
        return survey

    def output_path(self, name: str) -> Path:
        """Of an artifact, rebuilt if it has been deleted."""
        location = self._at_hand(name)
        if location is None:
            raise next(iter(self.errors.values()), StageFailed(f'"{name}" could not be rebuilt.'))
        return location.path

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
                with self.workspace.locked(self._output_locks(step)):
                    self._recover()
                    replaceable(self.plan.outputs[name], self.workspace)
        for name in dict.fromkeys(step.name.partition("/")[0] for step in stale):
            self.plan.written[name].check(paths)

    def _output_locks(self, step: Step) -> list[str]:
        places = [] if step.private else [self.plan.outputs[name] for name in step.outputs.values()]
        return [str(place.path.parent.resolve() / place.path.name) for place in places]

    def _assess(self, step: Step) -> Standing:
        self._standings[step.name] = standing = self.survey.assess(step)
        return standing

    def _settle(self, step: Step, *, needed: bool = False) -> None:
        """`needed`: its outputs must be on this disk, and not only on record."""
        standing = self._assess(step)
        if step.name in self.errors:
            return None
        if any(cause.kind == "upstream" for cause in standing.causes):
            return self._report(step, "skipped")
        if not (standing.causes or needed or self.always):
            return self._report(step, "reused")
        if not self.always and self._restored(step, standing):
            return self._report(step, "restored")
        inputs = {}
        for link in step.inputs.values():
            if link.relation != Relation.SUBJECT:
                if (location := self._at_hand(link.source)) is None:
                    return self._report(step, "skipped")
                inputs[link.source] = location
        locks = [str(self.survey.recipe(step)), *self._output_locks(step)]
        with self.workspace.locked(
            locks, lambda: self.observer.note(f'Waiting for another run of "{step.name}".')
        ):
            self._recover()
            standing = self._assess(step)
            if any(cause.kind == "upstream" for cause in standing.causes):
                return self._report(step, "skipped")
            if not (standing.causes or self.always or (needed and not self._on_disk(step))):
                return self._report(step, "reused")
            return self._execute(step, inputs)

    def _restored(self, step: Step, standing: Standing) -> bool:
        if step.private or not standing.same_work:
            return False
        locations = {role: self.plan.outputs[name] for role, name in step.outputs.items()}
        with self.workspace.locked(self._output_locks(step)):
            self._recover()
            records = self._assess(step).same_work
            back = any(restore(r, locations, self.workspace, self.plan.root) for r in records)
            return back and not self._assess(step).causes

    def _execute(self, step: Step, inputs: dict[str, Location]) -> None:
        from quantledger.ledger.environment import default_threads
        from quantledger.pipeline.executor import Execution
        from quantledger.pipeline.quiet import turn
        from quantledger.runners.watchdog import wait_for_headroom

        for _ in range(_TRIES_UNDER_PRESSURE):
            if not wait_for_headroom(self.plan.limits, 0):
                self.observer.note("Memory is short; waiting for some to be freed.")
                wait_for_headroom(self.plan.limits, _HEADROOM_WAIT_SECONDS)
            waiting = partial(
                self.observer.note, "Waiting: speed is measured with nothing else running."
            )
            with turn(alone=self.plan.stages[step.name].timed, on_wait=waiting):
                self.observer.started(step)
                execution = Execution(step, inputs, self.survey, self.threads or default_threads())
                executed = execution.run(self.plan.limits, self.observer)
            if not executed.worth_retrying:
                break
            self.observer.note(f'"{step.name}" gave way to memory pressure from other programs.')
        self._assess(step)
        self._report(step, "failed" if executed.error else "ran", executed.record)
        if isinstance(executed.error, BadInput):
            raise executed.error
        if executed.error:
            self.errors[step.name] = executed.error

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
