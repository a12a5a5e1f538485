"""The one path that records: check the inputs, run, check them again, publish, hash, append.

Every attempt ends in a record. Outputs are at their paths if and only if it says `succeeded`.
"""

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from quantledger.errors import QuantledgerError, StageFailed, from_os_error
from quantledger.formats import files
from quantledger.ledger import environment
from quantledger.ledger.hashing import hash_files, version
from quantledger.ledger.keys import key_of, recipe_of
from quantledger.ledger.redact import Redactor
from quantledger.pipeline.children import Ending, Launch, run_command, run_worker
from quantledger.pipeline.drafts import OUTPUT_ROLE
from quantledger.pipeline.journal import Journal, journalled
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.observer import Observer
from quantledger.pipeline.outputs import replaceable
from quantledger.pipeline.survey import Survey
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.environment import Identity
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Attempt, Input, Outcome, Record
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Job
from quantledger.stages.command import Command

_LOG_LINES_SHOWN = 15


@dataclass(frozen=True)
class Executed:
    record: Record
    error: QuantledgerError | None
    worth_retrying: bool


class _InputChanged(StageFailed):
    pass


def new_attempt_id() -> str:
    return secrets.token_hex(8)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Execution:
    """One attempt at one step. The caller holds the locks on its work and its outputs."""

    def __init__(
        self, step: Step, inputs: Mapping[str, Location], survey: Survey, threads: int
    ) -> None:
        self.step, self.inputs, self.survey, self.threads = step, inputs, survey, threads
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

    def run(self, limits: Limits, observer: Observer) -> Executed:
        ending, error = None, None
        with journalled(self.workspace, self.attempt) as journal:
            try:
                before = self._input_versions()
                self._require_same_inputs(before)
                ending = self._launch(journal, Launch(self.plan.root, limits, self.log, observer))
                self._require_same_inputs(before)
                if ending.error:
                    raise ending.error
                outputs = self._publish(journal)
                done = {"outputs": outputs, "metrics": ending.metrics}
                self.workspace.ledger.append(
                    self._ended("succeeded", ending).model_copy(update=done)
                )
            except (QuantledgerError, OSError) as raised:
                error = from_os_error(raised) if isinstance(raised, OSError) else raised
                tripped = ending is not None and ending.watched.trip is not None
                outcome: Outcome = "stopped" if tripped else "failed"
                if isinstance(error, _InputChanged):
                    outcome = "invalid"
                journal.ending = self._ended(outcome, ending, error)
        entry = self.workspace.ledger.of_attempt(self.attempt.id)
        assert entry is not None
        if entry.record.outcome in ("succeeded", "invalid"):
            files.remove(self.checkpoint)
        trip = ending.watched.trip if ending else None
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
        machine = self.survey.machine
        identity = machine.identity(self.stage) or Identity()
        libraries = machine.engine_libraries if self.stage.uses_engine else {}
        return Attempt(
            id=new_attempt_id(),
            stage=self.step.name,
            kind=self.step.kind,
            version=self.step.version,
            config=self.step.config,
            chosen=self.step.chosen,
            inputs=inputs,
            key=key_of(recipe_of(self.step, inputs), identity),
            environment=environment.capture(self.plan.root, identity, libraries, self.threads),
            started=now(),
            outcome="interrupted",
        )

    def _ended(
        self, outcome: Outcome, ending: Ending | None, error: Exception | None = None
    ) -> Attempt:
        return self.attempt.model_copy(
            update={
                "outcome": outcome,
                "error": error and Redactor(self.plan.root).text(str(error)),
                "exit_status": ending and ending.watched.exit_status,
                "usage": ending and ending.watched.usage,
                "log_sha256": hash_files([self.log])[self.log] if self.log.exists() else None,
            }
        )

    def _input_versions(self) -> dict[str, list[tuple[int, ...]]]:
        versions = {}
        for name, location in self.inputs.items():
            with suppress(FileNotFoundError):
                versions[name] = [version(path.stat()) for path in location.listing()[1].values()]
        return versions

    def _require_same_inputs(self, before: Mapping[str, list[tuple[int, ...]]]) -> None:
        """Digests show a write that hid its time, and times show one that was undone again."""
        after, found = self._input_versions(), describe(self.inputs, self.workspace.cache)
        for name, location in self.inputs.items():
            same = name in found and found[name].sha256 == self.survey.artifacts[name].sha256
            if not same or after.get(name) != before.get(name):
                advice = " If the command writes that file, declare it as an output."
                raise _InputChanged(
                    f'Its input "{name}" ({location.shown}) changed while it ran, so nothing was'
                    f" kept.{advice if isinstance(self.stage, Command) else ''}"
                )

    def _launch(self, journal: Journal, launch: Launch) -> Ending:
        if isinstance(self.stage, Command):
            self._clear_outputs(journal)
            return run_command(self.stage, self.inputs, launch)
        scratch = journal.folder / "scratch"
        output = self.outputs.get(OUTPUT_ROLE)
        job = Job(
            paths={name: location.path for name, location in self.inputs.items()},
            artifacts={
                link.source: self.survey.artifacts[link.source]
                for link in self.step.inputs.values()
            },
            output=scratch / "out" / (output.path.name if output else OUTPUT_ROLE),
            scratch=scratch / "work",
            threads=self.threads,
            limits=launch.limits,
            checkpoint=self.checkpoint,
        )
        job.scratch.mkdir(parents=True)
        job.output.parent.mkdir()
        return run_worker(self.stage, job, scratch, launch)

    def _clear_outputs(self, journal: Journal) -> None:
        standing: dict[Path, dict[str, str] | None] = {}
        for location in self.outputs.values():
            if self.step.private:
                standing[location.path] = {} if files.exists(location.path) else None
            else:
                standing |= replaceable(location, self.workspace)
        journal.clear(standing)

    def _publish(self, journal: Journal) -> dict[str, Artifact]:
        parts = [part for location in self.outputs.values() for part in location.parts()]
        if not isinstance(self.stage, Command):
            self._clear_outputs(journal)
            for part in parts:
                if (written := journal.folder / "scratch" / "out" / part.name).exists():
                    files.move(written, part)
        if missing := [part for part in parts if not part.exists()]:
            raise StageFailed(f"It did not write its output {missing[0]}.")
        # Hashed where they stay, since a rename would void the cached digests.
        outputs = describe(self.outputs, self.workspace.cache)
        if not self.step.private:
            for location in self.outputs.values():
                for path in location.listing()[1].values():
                    _flush(path)
        return outputs

    def _with_log(self, error: QuantledgerError, ending: Ending | None) -> QuantledgerError:
        """For the terminal: the end of the log can hold prompts, and never enters the record."""
        if ending is None or error is not ending.error or ending.watched.exit_status == 0:
            return error
        lines = self.log.read_text("utf-8", "replace").splitlines()
        tail = [
            line[:300]
            for line in lines
            if not line.replace(".", "", 1).isdigit() or isinstance(self.stage, Command)
        ]
        if not tail:
            return error
        shown = "".join(f"\n    {line}" for line in tail[-_LOG_LINES_SHOWN:])
        return type(error)(f"{error}\n  The end of {self.log}:{shown}")


def _flush(path: Path) -> None:
    """After a power cut, the ledger must not vouch for bytes that never reached the disk."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
