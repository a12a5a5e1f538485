"""The entry point: from a command line to an exit status, with one message for any error."""

import gc
import json
import os
import signal
import sys
from itertools import takewhile
from typing import NoReturn

import typer

from quantledger.cli.app import app
from quantledger.errors import BadInput, QuantledgerError, from_os_error

INTERRUPTED = 130


def spread_calibration(arguments: list[str]) -> list[str]:
    """`heal --calibration a b` means `--calibration a --calibration b`, which click can parse."""
    if arguments[:1] not in (["heal"], ["quantize"], ["prune-experts"]) or (
        arguments[1:2] and arguments[1][:1] == "-"
    ):
        return arguments
    spread: list[str] = []
    for argument in arguments:
        if spread[-2:-1] == ["--calibration"] and not argument.startswith("-"):
            spread.append("--calibration")
        spread.append(argument)
    return spread


def invoke(arguments: list[str]) -> int:
    """Run one command line, and return its exit status."""
    shown = False
    try:
        status = app(spread_calibration(arguments), "quantledger", standalone_mode=False)
        if status != INTERRUPTED:
            return int(status or 0)
        raise typer.Abort
    except (QuantledgerError, OSError) as raised:
        error = from_os_error(raised) if isinstance(raised, OSError) else raised
        message, status = str(error), error.exit_status
    except typer.Abort:
        message, status = "Interrupted. Earlier outputs are as they were.", INTERRUPTED
    except typer.TyperException as misuse:
        misuse.show()  # type: ignore[attr-defined]
        message, status, shown = misuse.format_message(), BadInput.exit_status, True
    if "--json" in takewhile(lambda argument: argument != "--", arguments):
        typer.echo(json.dumps({"error": message, "exit_status": status}, indent=2))
    if not shown:
        from quantledger.cli import terminal

        terminal.complain(message)
    return int(status)


def main() -> NoReturn:
    # Imports make many objects and no garbage, so the collector would only slow start-up.
    gc.set_threshold(100_000)
    # We use no pydantic plugins, and looking for them takes another tenth.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) == signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    status = invoke(sys.argv[1:])
    gc.freeze()  # or the interpreter walks every object once more on its way out
    sys.exit(status)
