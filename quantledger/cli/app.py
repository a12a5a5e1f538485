"""Gathers the commands. Each imports what it needs when it runs, so that all start quickly."""

from typing import Annotated

import typer

from quantledger import __version__
from quantledger.cli import (
    doctor_command,
    ledger_commands,
    measure_commands,
    model_commands,
    plan_commands,
    receipt_commands,
    report_command,
    sweep_command,
    tool_commands,
)
from quantledger.cli.help import SectionedGroup, examples

_SECTIONS = {
    "Setting up": [doctor_command],
    "Plans": [plan_commands],
    "Making models": [model_commands],
    "Measuring": [measure_commands, sweep_command],
    "Model tools": [tool_commands],
    "Receipts and reports": [receipt_commands, report_command],
    "The ledger": [ledger_commands],
}

app = typer.Typer(
    cls=SectionedGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=examples("demo", "heal --help"),
)
for title, modules in _SECTIONS.items():
    for module in modules:
        for entry in (*module.app.registered_commands, *module.app.registered_groups):
            entry.rich_help_panel = title
        app.add_typer(module.app)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"quantledger {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Quantize, heal and measure GGUF models, with receipts that anyone can check.

    Exit status: 0 passed, 1 a check said no, 2 bad input, 3 a stage failed.
    """
