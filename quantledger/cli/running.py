"""What every command that runs stages does around the run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import BinaryIO

from quantledger.cli.options import RunOptions
from quantledger.cli.progress import ProgressDisplay
from quantledger.pipeline.plan import Plan, validated
from quantledger.pipeline.runner import Run
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.plan import LimitsTable


@contextmanager
def running(
    plan: Plan, options: RunOptions, command_output: BinaryIO | None = None
) -> Iterator[Run]:
    given = validated(LimitsTable, {"max_memory": options.max_memory, "timeout": options.timeout})
    plan = replace(plan, limits=plan.limits.model_copy(update=given.model_dump(exclude_none=True)))
    display = ProgressDisplay(len(plan.protocol.steps), command_output)
    with Workspace.open(options.workspace, plan.root, create=True) as workspace, closing(display):
        yield Run(plan, workspace, display, options.threads)
