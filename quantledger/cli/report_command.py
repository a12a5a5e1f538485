"""report."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from quantledger.cli.options import (
    AsJson,
    Output,
)

app = typer.Typer()


@app.command()
def report(
    receipt: Path,
    output: Output,
    check: Annotated[
        bool,
        Option("--check", help="Write nothing; fail if the file is not what would be written."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write the Markdown report of a receipt. The same receipt always gives the same bytes."""
    from quantledger.cli import terminal
    from quantledger.pipeline.reporting import check_report, write_report
    from quantledger.pipeline.verify import sound_receipt

    (check_report if check else write_report)(sound_receipt(receipt), output)
    if as_json:
        terminal.emit({"report": output, "checked": check})
    else:
        terminal.say(f"{output} matches {receipt}." if check else f"Wrote {output}.")
