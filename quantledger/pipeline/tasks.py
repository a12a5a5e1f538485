"""The part of an attempt that can run on any machine that sees the project's folder.

It hashes the inputs, runs the child under the watchdog, and checks that the inputs stood still.
It never touches the ledger.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantledger.errors import QuantledgerError, StageFailed, from_os_error
from quantledger.formats import files
from quantledger.ledger.cache import Cache
from quantledger.ledger.hashing import version
from quantledger.pipeline.children import Ending, Launch, run_command, run_worker
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.observer import Observer
from quantledger.pipeline.quiet import turn
from quantledger.runners.watchdog import wait_for_headroom
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Job, Stage
from quantledger.stages.command import Command

_HEADROOM_WAIT_SECONDS = 60


class InputChanged(StageFailed):
    pass


@dataclass(frozen=True)
class Task:
    stage: Stage
    inputs: Mapping[str, Location]
    artifacts: Mapping[str, Artifact]
    outputs: list[Path]
    """Where the child writes: in place for a command, and otherwise below `scratch`."""
    root: Path
    scratch: Path
    checkpoint: Path
    log: Path
    limits: Limits


def perform(task: Task, threads: int, cache: Cache, observer: Observer) -> Ending:
    ending = Ending(None, {}, None)
    try:
        with turn(
            alone=task.stage.timed,
            on_wait=lambda: observer.note("Waiting: speed is measured with nothing else running."),
        ):
            if not wait_for_headroom(task.limits, 0):
                observer.note("Memory is short; waiting for some to be freed.")
                wait_for_headroom(task.limits, _HEADROOM_WAIT_SECONDS)
            before = _versions(task)
            _require_same_inputs(task, before, cache)
            ending = _launch(task, threads, Launch(task.root, task.limits, task.log, observer))
            _require_same_inputs(task, before, cache)
    except QuantledgerError as error:
        return replace(ending, error=error)
    except OSError as error:
        return replace(ending, error=from_os_error(error))
    return ending


def _launch(task: Task, threads: int, launch: Launch) -> Ending:
    # A worker that died may have begun this task before.
    for path in [task.scratch, *task.outputs]:
        files.remove(path)
    if isinstance(task.stage, Command):
        return run_command(task.stage, task.inputs, launch)
    job = Job(
        paths={name: location.path for name, location in task.inputs.items()},
        artifacts=task.artifacts,
        output=task.outputs[0] if task.outputs else task.scratch / "out" / "output",
        scratch=task.scratch / "work",
        threads=threads,
        limits=task.limits,
        checkpoint=task.checkpoint,
    )
    job.scratch.mkdir(parents=True)
    job.output.parent.mkdir()
    return run_worker(task.stage, job, task.scratch, launch)


def _versions(task: Task) -> dict[str, list[os.stat_result]]:
    versions = {}
    for name, location in task.inputs.items():
        with suppress(FileNotFoundError):
            versions[name] = [path.stat() for path in location.listing()[1].values()]
    return versions


def _untouched(before: os.stat_result, after: os.stat_result) -> bool:
    """A moved ctime shows an edit that was undone, unless a new link or mode explains it."""
    explained = (before.st_nlink, before.st_mode) != (after.st_nlink, after.st_mode)
    return version(before) == version(after) and (
        before.st_ctime_ns == after.st_ctime_ns or explained
    )


def _require_same_inputs(
    task: Task, before: Mapping[str, list[os.stat_result]], cache: Cache
) -> None:
    after, found = _versions(task), describe(task.inputs, cache)
    for name, location in task.inputs.items():
        same = name in found and found[name].sha256 == task.artifacts[name].sha256
        if not same or not all(map(_untouched, before.get(name, ()), after.get(name, ()))):
            advice = " If the command writes that file, declare it as an output."
            raise InputChanged(
                f'Its input "{name}" ({location.shown}) changed while it ran, so nothing was'
                f" kept.{advice if isinstance(task.stage, Command) else ''}"
            )
