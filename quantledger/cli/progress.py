"""Shows a run's progress, with the time left, on standard error."""

import sys
import time
from typing import TYPE_CHECKING, BinaryIO

from quantledger.cli import terminal
from quantledger.pipeline.observer import Action, Observer
from quantledger.reports.text import duration, printable
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 15


class ProgressDisplay(Observer):
    """A bar on a terminal, and an occasional line anywhere else."""

    def __init__(self, steps: int, command_output: BinaryIO | None = None) -> None:
        """A command's standard output goes to `command_output`, or else to standard error."""
        self._steps, self._settled = steps, set[str]()
        self._command_output = command_output or sys.stderr.buffer
        self._bar: Progress | None = None
        self._title = ""
        self._last_line = 0.0
        self._first: tuple[float, float] | None = None

    def started(self, step: Step) -> None:
        self.close()
        place = min(len(self._settled) + 1, self._steps)
        self._title = printable(f"[{place}/{self._steps}] {step.name}")
        self._last_line = time.monotonic()
        self._first = None
        # A command may print, and would tear a bar.
        if sys.stderr.isatty() and step.kind != "command":
            self._bar = _bar()
            self._bar.add_task(self._title, total=None, left="")
            self._bar.start()
        elif self._steps > 1:
            terminal.say(f"  {self._title}", err=True)

    def progressed(self, fraction: float) -> None:
        now = time.monotonic()
        # From the first report, so that the time to load a model does not count as work.
        since, start = self._first = self._first or (now, fraction)
        rate = (fraction - start) / (now - since) if fraction > start and now > since else 0
        left = f"{duration(max(1 - fraction, 0) / rate)} left" if rate else ""
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], total=1, completed=fraction, left=left)
        elif left and fraction < 0.99 and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            terminal.say(f"  {self._title}: {fraction:.0%}, {left}", err=True)

    def printed(self, stream: int, data: bytes) -> None:
        sink = self._command_output if stream == 1 else sys.stderr.buffer
        sink.write(data)
        sink.flush()

    def settled(self, step: Step, action: Action, record: Record | None) -> None:
        self.close()
        self._settled.add(step.name)
        if action == "ran":
            took = duration(record.seconds if record else 0)
            terminal.mark("passed", f"{step.name} ran in {took}", err=True)
        elif action == "skipped":
            terminal.mark("unchecked", f"{step.name} skipped", err=True)
        elif action != "failed" and "/" not in step.name:
            terminal.mark("passed", f"{step.name} {action}", err=True)

    def note(self, text: str) -> None:
        terminal.mark("overridden", text, err=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _bar() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    )
