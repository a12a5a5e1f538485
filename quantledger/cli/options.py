"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DEFAULT_PLAN = Path("audit.toml")

AsJson = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]
PlanPath = Annotated[Path, Argument(metavar="[PLAN]", help="A TOML plan.")]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]
WorkspacePath = Annotated[
    Path | None,
    Option(
        "--workspace",
        metavar="DIR",
        help="Where the ledger is. By default, .quantledger/ beside the plan, or here.",
    ),
]
MaxMemory = Annotated[
    str | None, Option(metavar="SIZE", help="Stop a stage that holds more than this, such as 2GiB.")
]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Stop a stage that takes longer than this.")
]
Threads = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Threads for a stage. By default, one for each physical core."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any other config key of the stage, as in a plan."),
]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Also write the checks as JUnit XML.")]
Reference = Annotated[str, Option(metavar="MODEL", help="The unquantized GGUF.")]
Calibration = Annotated[
    list[str] | None,
    Option(metavar="TEXT...", help="Text files, JSONL files or folders of them."),
]


@dataclass(frozen=True)
class RunOptions:
    """The options of every command that runs stages."""

    workspace: WorkspacePath = None
    max_memory: MaxMemory = None
    timeout: Timeout = None
    threads: Threads = None
    as_json: AsJson = False


def runs_stages(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of RunOptions in place of the command's first parameter."""
    common = inspect.signature(RunOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def gather(**given: Any) -> None:
        command(RunOptions(**{name: given.pop(name) for name in common}), **given)

    gather.__signature__ = inspect.Signature([*own, *common.values()])  # type: ignore[attr-defined]
    return gather
