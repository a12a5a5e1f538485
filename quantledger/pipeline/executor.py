"""The one path that records: have a machine do the task, publish, hash, and append.

Every attempt ends in a record. Outputs are at their paths if and only if it says `succeeded`.
"""

import os
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from quantledger.errors import QuantledgerError, StageFailed, from_os_error
from quantledger.formats import files
from quantledger.ledger.hashing import adopt_digest, hash_files
from quantledger.ledger.keys import key_of, recipe_of
from quantledger.ledger.redact import Redactor
from quantledger.pipeline.children import Ending
from quantledger.pipeline.journal import Journal, journalled
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.notes import new_attempt_id, now
from quantledger.pipeline.observer import Observer
from quantledger.pipeline.outputs import replaceable
from quantledger.pipeline.survey import Survey
from quantledger.pipeline.tasks import InputChanged, Task
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Attempt, Input, Outcome, Record
from quantledger.schemas.resources import Limits
from quantledger.stages.command import Command
from quantledger.stages.function import Function

_LOG_LINES_SHOWN = 15


@dataclass(frozen=True)
class Executed:
    record: Record
    error: QuantledgerError | None
    worth_retrying: bool


class Execution:
    """One attempt at one step. The caller holds the locks on its work and its outputs."""

    def __init__(self, step: Step, inputs: Mapping[str, Location], survey: Survey) -> None:
        self.step, self.inputs, self.survey = step, inputs, survey
        self.workspace, self.plan = survey.workspace, survey.plan
        self.stage = self.plan.stages[step.name]
        self.attempt = self._begin()
        self.log = self.workspace.logs / f"{self.attempt.id}.log"
        self.checkpoint = self.workspace.checkpoints / self.attempt.key
        self.outputs = {
            role: survey.result_location(step, self.attempt.key)
            if step.private
            else self.plan.outputs[name]
            for role, name in step.outputs.items()
        }
        self.parts = [part for location in self.outputs.values() for part in location.parts()]

    def run(self, limits: Limits, observer: Observer) -> Executed:
        ending, error, began = Ending(None, {}, None), None, time.monotonic()
        with journalled(self.workspace, self.attempt) as journal:
            try:
                task = self._prepare(journal, limits)
                ending, environment = self.survey.machine.perform(task, observer)
                self.attempt = self.attempt.model_copy(
                    update={"environment": environment or self.attempt.environment}
                )
                if ending.error:
                    raise ending.error
                metrics = ending.metrics
                if isinstance(self.stage, Function):
                    metrics = Redactor(self.plan.root).value(metrics)
                done = {"outputs": self._publish(journal, task, ending), "metrics": metrics}
                self.workspace.ledger.append(
                    self._ended(ending, None, began).model_copy(update=done)
                )
            except (QuantledgerError, OSError) as raised:
                error = from_os_error(raised) if isinstance(raised, OSError) else raised
                journal.ending = self._ended(ending, error, began)
        entry = self.workspace.ledger.of_attempt(self.attempt.id)
        assert entry is not None
        if entry.record.outcome in ("succeeded", "invalid"):
            files.remove(self.checkpoint)
        trip = ending.watched and ending.watched.trip
        return Executed(
            entry.record, error and self._with_log(error, ending), bool(trip and trip.outside)
        )

    def _begin(self) -> Attempt:
        inputs = {
            role: Input(
                **dict(self.survey.artifacts[link.source]), name=link.source, relation=link.relation
            )
            for role, link in self.step.inputs.items()
        }
        environment = self.survey.machine.environment(self.stage)
        return Attempt(
            id=new_attempt_id(),
            plan=self.plan.account,
            stage=self.step.name,
            kind=self.step.kind,
            version=self.step.version,
            config=self.step.config,
            chosen=self.step.chosen,
            inputs=inputs,
            key=key_of(recipe_of(self.step, inputs), environment.identity),
            environment=environment,
            started=now(),
            outcome="interrupted",
        )

    def _ended(self, ending: Ending, error: Exception | None, began: float) -> Attempt:
        outcome: Outcome = "succeeded" if error is None else "failed"
        if isinstance(error, InputChanged):
            outcome = "invalid"
        elif ending.watched and ending.watched.trip:
            outcome = "stopped"
        return self.attempt.model_copy(
            update={
                "outcome": outcome,
                "seconds": round(time.monotonic() - began, 3),
                "error": error and Redactor(self.plan.root).text(str(error)),
                "exit_status": ending.watched and ending.watched.exit_status,
                "usage": ending.watched and ending.watched.usage,
                "log_sha256": hash_files([self.log])[self.log] if self.log.exists() else None,
            }
        )

    def _prepare(self, journal: Journal, limits: Limits) -> Task:
        scratch = journal.folder / "scratch"
        written = [scratch / "out" / part.name for part in self.parts]
        if isinstance(self.stage, Command):
            self._clear_outputs(journal)
            written = self.parts
        sources = [link.source for link in self.step.inputs.values()]
        return Task(
            stage=self.stage,
            inputs=self.inputs,
            artifacts={name: self.survey.artifacts[name] for name in sources},
            outputs=written,
            root=self.plan.root,
            scratch=scratch,
            checkpoint=self.checkpoint,
            log=self.log,
            limits=limits,
        )

    def _clear_outputs(self, journal: Journal) -> None:
        standing: dict[Path, dict[str, str] | None] = {}
        for location in self.outputs.values():
            if self.step.private:
                standing[location.path] = {} if files.exists(location.path) else None
            else:
                standing |= replaceable(location, self.workspace)
        journal.clear(standing)

    def _publish(self, journal: Journal, task: Task, ending: Ending) -> dict[str, Artifact]:
        for written, part in zip(task.outputs, self.parts, strict=True):
            if not written.exists():
                raise StageFailed(f"It did not write its output {part}.")
        if not isinstance(self.stage, Command):
            self._clear_outputs(journal)
            for written, part in zip(task.outputs, self.parts, strict=True):
                files.move(written, part)
                if hashed := ending.digests.get(part.name):
                    adopt_digest(part, *hashed, self.workspace.cache)
        public = [] if self.step.private else self.outputs.values()
        paths = [path for location in public for path in location.listing()[1].values()]
        with ThreadPoolExecutor(1) as disk:
            flushed = disk.map(_flush, paths)
            # Hashed where they stay, since a rename would void the cached digests.
            outputs = describe(self.outputs, self.workspace.cache)
            list(flushed)
        return outputs

    def _with_log(self, error: QuantledgerError, ending: Ending) -> QuantledgerError:
        """For the terminal: the end of the log can hold prompts, and never enters the record."""
        its_program = self.stage.programs() and type(ending.error) is StageFailed
        if ending.watched is None or not (ending.watched.exit_status or its_program):
            return error
        lines = self.log.read_text("utf-8", "replace").splitlines()
        if not isinstance(self.stage, Command):
            lines = [line for line in lines if not line.replace(".", "", 1).isdigit()]  # progress
        shown = "".join(f"\n    {line[:300]}" for line in lines[-_LOG_LINES_SHOWN:])
        return type(error)(f"{error}\n  The end of {self.log}:{shown}") if shown else error


def _flush(path: Path) -> None:
    """After a power cut, the ledger must not vouch for bytes that never reached the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
