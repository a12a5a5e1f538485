"""Runs independent steps at once, each from a process of its own.

Such a process is an ordinary run of one step, so the locks and the journal that let runs share a
workspace are all that it needs.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from graphlib import TopologicalSorter
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantledger.errors import QuantledgerError, StageFailed, from_os_error
from quantledger.pipeline.estimates import estimates
from quantledger.pipeline.observer import Action, Observer
from quantledger.pipeline.workspace import Workspace
from quantledger.runners.watchdog import default_limits
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

if TYPE_CHECKING:
    from quantledger.pipeline.runner import Run

_MEMORY_MARGIN = 1.25


@dataclass(frozen=True)
class _Running:
    step: Step
    process: BaseProcess
    memory: float


def run_in_parallel(run: "Run", slots: int, budget_applies: bool) -> None:
    """With `budget_applies`, steps start only while their expected memory fits the limit."""
    steps = {step.name: step for step in run.plan.protocol.steps}
    sorter = TopologicalSorter({name: run.needs(step) for name, step in steps.items()})
    sorter.prepare()
    budget = default_limits(run.plan.limits).max_memory or 0
    context = multiprocessing.get_context("spawn")
    waiting: list[tuple[Step, float]] = []
    running: dict[Connection, _Running] = {}
    try:
        while sorter.is_active():
            for name in sorter.get_ready():
                if not run.has_work(steps[name]):
                    sorter.done(name)
                    continue
                known = estimates([steps[name]], run.survey)[name].memory
                share = known * _MEMORY_MARGIN if known else budget / slots
                waiting.append((steps[name], share if budget_applies else 0))
            for step, memory in list(waiting):
                used = sum(each.memory for each in running.values())
                if not running or (len(running) < slots and used + memory <= budget):
                    waiting.remove((step, memory))
                    events, sender = context.Pipe(duplex=False)
                    arguments = (run.for_another_process(), run.workspace.path, step.name, sender)
                    process = context.Process(target=_one_step, args=arguments)
                    process.start()
                    sender.close()
                    running[events] = _Running(step, process, memory)
            ready = wait(list(running)) if running else []
            for events in [each for each in running if each in ready]:
                if not _relay(events, running[events], run):
                    sorter.done(running.pop(events).step.name)
    finally:
        for events, each in running.items():
            each.process.terminate()
            events.close()
        for each in running.values():
            each.process.join()


def _relay(events: Connection, running: _Running, run: "Run") -> bool:
    """Pass on one event. False once the process has ended."""
    try:
        event, *arguments = events.recv()
    except EOFError:
        running.process.join()
        if running.process.exitcode:
            run.fail(running.step, StageFailed("The process that ran it died."))
        run.reassess(running.step)
        return False
    if event == "failed":
        run.fail(running.step, *arguments)
    else:
        if event == "settled":
            run.actions[arguments[0].name] = arguments[1]
        getattr(run.observer, event)(*arguments)
    return True


class _Forward(Observer):
    def __init__(self, events: Connection) -> None:
        self._events = events

    def send(self, *event: object) -> None:
        with suppress(BrokenPipeError):
            self._events.send(event)

    def started(self, step: Step) -> None:
        self.send("note", f"{step.name} started.")

    def printed(self, stream: int, data: bytes) -> None:
        self.send("printed", stream, data)

    def settled(self, step: Step, action: Action, record: Record | None) -> None:
        self.send("settled", step, action, record)

    def note(self, text: str) -> None:
        self.send("note", text)


def _one_step(
    make_run: Callable[..., "Run"], workspace: Path, name: str, events: Connection
) -> None:
    def interrupt(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise KeyboardInterrupt

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    # Ctrl-C reaches the parent too, which passes it on once.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, interrupt)
    threading.Thread(target=follow_parent, daemon=True).start()
    observer = _Forward(events)
    with suppress(KeyboardInterrupt), Workspace(workspace) as opened:
        run = make_run(workspace=opened, observer=observer)
        try:
            run.go_one(name)
        except (QuantledgerError, OSError) as raised:
            run.errors[name] = from_os_error(raised) if isinstance(raised, OSError) else raised
        for error in run.errors.values():
            observer.send("failed", error)
