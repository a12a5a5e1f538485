"""The command `doctor`."""

from pathlib import Path

import typer

from quantledger.cli.help import examples
from quantledger.cli.options import AsJson

app = typer.Typer()

_OUTCOMES = {"ok": "passed", "lacking": "unchecked", "broken": "failed"}


@app.command(epilog=examples("doctor"))
def doctor(as_json: AsJson = False) -> None:
    """Show the engine, memory, disk and tools, with the fix for each lack.

    It exits 1 only if something is broken, and not if it is merely missing.
    """
    from quantledger.cli import terminal
    from quantledger.pipeline.checkup import examine
    from quantledger.schemas.gates import Check, all_accepted

    conditions = examine(Path.cwd())
    checks = [
        Check(
            name=each.name,
            outcome=_OUTCOMES[each.state],
            details=[each.found, f"Fix: {each.fix}"] if each.fix else [each.found],
        )
        for each in conditions
    ]
    if as_json:
        terminal.emit({"passed": all_accepted(checks), "conditions": conditions})
    else:
        terminal.checks(checks)
    terminal.exit_by(checks)
