"""What every command that runs stages does around the run, and what `run` says after it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import typer

from quantledger.cli import terminal
from quantledger.cli.options import RunOptions
from quantledger.cli.progress import ProgressDisplay
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.runner import Run
from quantledger.pipeline.workspace import Workspace
from quantledger.reports.results import divergences
from quantledger.schemas.explain import validated
from quantledger.schemas.plan import LimitsTable

if TYPE_CHECKING:
    from quantledger.pipeline.audits import Finished


@contextmanager
def running(
    plan: Plan, options: RunOptions, command_output: BinaryIO | None = None
) -> Iterator[Run]:
    given = validated(LimitsTable, {"max_memory": options.max_memory, "timeout": options.timeout})
    plan = replace(plan, limits=plan.limits.model_copy(update=given.model_dump(exclude_none=True)))
    display = ProgressDisplay(len(plan.protocol.steps), command_output)
    with Workspace.open(options.workspace, plan.root, create=True) as workspace, closing(display):
        yield Run(plan, workspace, display, options.threads)


def show_run(run: Run, done: "Finished", plan: Path, as_json: bool) -> None:
    error = run.failure()
    if as_json:
        labels = {name: entry.label for name, entry in done.audit.entries.items()}
        terminal.emit(
            {
                "passed": error is None and done.passed,
                "error": error and str(error),
                "stages": [
                    {"name": name, "action": run.actions[name], "record": labels.get(name)}
                    for name in done.audit.steps
                ],
                "divergence": dict(divergences(done.audit)),
                "gates": done.verdicts,
                "receipt": terminal.near(done.receipt),
                "report": terminal.near(done.report),
            }
        )
    elif error is None:
        terminal.say(err=True)
        terminal.figures(done.audit)
        terminal.verdicts(done.verdicts, plan)
        terminal.say()
        terminal.say(f"Receipt  {terminal.near(done.receipt)}")
        terminal.say(f"Report   {terminal.near(done.report)}")
    if error is not None:
        terminal.complain(str(error))
        raise typer.Exit(error.exit_status)
    terminal.exit_by(done.verdicts)
