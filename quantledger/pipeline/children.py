"""Runs one stage in a watched child: our worker, or the user's own command."""

import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantledger.errors import BadInput, QuantledgerError, Refused, StageFailed
from quantledger.formats import files
from quantledger.pipeline.locations import Location
from quantledger.pipeline.observer import Observer
from quantledger.pipeline.quiet import INSIDE_A_STAGE
from quantledger.runners.watchdog import Watched, watch
from quantledger.schemas.base import JsonObject
from quantledger.schemas.resources import Limits
from quantledger.stages import worker
from quantledger.stages.base import Job, Stage
from quantledger.stages.command import Command
from quantledger.stages.outside.printed import SEARCHED_BYTES

SIGNING_KEY_VARIABLE = "QUANTLEDGER_SIGNING_KEY"
_ERRORS = {error.exit_status: error for error in (Refused, BadInput, StageFailed)}


@dataclass(frozen=True)
class Launch:
    root: Path
    limits: Limits
    log: Path
    observer: Observer

    def watch(
        self, argv: list[str], env: Mapping[str, str], on_output: Callable[[int, bytes], None]
    ) -> Watched:
        inherited = {name: text for name, text in env.items() if name != SIGNING_KEY_VARIABLE}
        inherited[INSIDE_A_STAGE] = "1"
        self.log.parent.mkdir(exist_ok=True)
        return watch(
            argv,
            cwd=self.root,
            env=inherited,
            limits=self.limits,
            log=self.log,
            on_output=on_output,
            on_beat=self.observer.beat,
        )


@dataclass(frozen=True)
class Ending:
    watched: Watched | None
    """None if the child never started."""
    metrics: JsonObject
    error: QuantledgerError | None
    digests: worker.Digests = field(default_factory=dict)


def run_worker(stage: Stage, job: Job, folder: Path, launch: Launch) -> Ending:
    def on_output(stream: int, data: bytes) -> None:
        # Each report is one short write, and so arrives whole.
        if stream == 1 and (last := data.split()[-1:]) and last[0].replace(b".", b"", 1).isdigit():
            launch.observer.progressed(float(last[0]))

    env = worker.thread_settings(job.threads) | dict(os.environ)
    watched = launch.watch(worker.request(stage, job, folder), env, on_output)
    if failure := _failure(watched):
        return Ending(watched, {}, failure)
    reply = worker.Reply.model_validate_json((folder / worker.REPLY_NAME).read_bytes())
    error = None if reply.error is None else _ERRORS[reply.exit_status](reply.error)
    return Ending(watched, reply.metrics, error, reply.digests)


def run_command(command: Command, inputs: Mapping[str, Location], launch: Launch) -> Ending:
    for path, source in command.edits.items():
        copy = replace(inputs[source], path=(launch.root / path).expanduser())
        if len(copy.parts()) != len(inputs[source].parts()):
            raise BadInput(f"{path} must be named like the first shard of {source}, and only then.")
        for original, part in zip(inputs[source].parts(), copy.parts(), strict=True):
            files.copy(original, part)
    printed = {1: bytearray(), 2: bytearray()}

    def on_output(stream: int, data: bytes) -> None:
        launch.observer.printed(stream, data)
        if command.metrics:
            printed[stream] += data
            del printed[stream][:-SEARCHED_BYTES]

    # The command line sets this one for its own start-up, and not for the user's programs.
    ambient = {
        name: text for name, text in os.environ.items() if name != "PYDANTIC_DISABLE_PLUGINS"
    }
    watched = launch.watch(command.argv, ambient | command.env, on_output)
    if failure := _failure(watched):
        return Ending(watched, {}, failure)
    metrics = command.read_metrics(*(data.decode(errors="replace") for data in printed.values()))
    for name in [name for name, value in metrics.items() if value is None]:
        launch.observer.note(f'The command printed no number for "{name}", so it is void.')
    return Ending(watched, metrics, None)


def _failure(watched: Watched) -> StageFailed | None:
    if watched.trip:
        return StageFailed(f"The watchdog stopped it. {watched.trip.reason}")
    if watched.exit_status < 0:
        return StageFailed(f"It was ended by a signal: {signal.strsignal(-watched.exit_status)}.")
    return (
        StageFailed(f"It exited with status {watched.exit_status}.")
        if watched.exit_status
        else None
    )
