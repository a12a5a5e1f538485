"""report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from quantledger.cli.help import examples
from quantledger.cli.options import AsJson
from quantledger.cli.receipt_commands import demands
from quantledger.errors import BadInput, Refused

if TYPE_CHECKING:
    from quantledger.pipeline.verify import Demands
    from quantledger.schemas.receipt import Receipt

app = typer.Typer()


@app.command(
    epilog=examples(
        "report receipt.json -o report.html",
        "report receipt.json --format card -o card.md",
        "report receipt.json -o report.html --check",
    )
)
def report(
    receipt: Annotated[Path, Argument(metavar="RECEIPT", help="The audit to report on.")],
    later: Annotated[
        Path | None, Argument(metavar="[LATER]", help="Report what changed in this receipt.")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The file to write. By default, print."),
    ] = None,
    form: Annotated[
        str | None,
        Option("--format", metavar="md|html|json|csv|card", help="By default, the file's suffix."),
    ] = None,
    into: Annotated[
        Path | None, Option(metavar="FILE", help="Update only the marked text of this file.")
    ] = None,
    tag: Annotated[
        str, Option(metavar="TAG", help="With --into: fill the `quantledger:TAG` markers instead.")
    ] = "",
    check: Annotated[
        bool, Option("--check", help="Write nothing. Verify, and fail if the file has drifted.")
    ] = False,
    key: Annotated[
        Path | None, Option(metavar="NAME.pub", help="With --check: demand this signature.")
    ] = None,
    artifacts: Annotated[
        str | None, Option(metavar="DIR|hf://REPO@REV", help="With --check: check the files there.")
    ] = None,
    plan: Annotated[
        Path | None, Option("--plan", metavar="PLAN", help="With --check: demand this plan.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a report or a model card from a receipt, or compare two receipts.

    The same receipt always gives the same bytes.
    """
    from quantledger.cli import terminal
    from quantledger.pipeline import reporting
    from quantledger.pipeline.verify import sound_receipt

    target = into or output
    chosen = reporting.format_of(output, form or ("json" if as_json and not target else None))
    misuses = {
        "--into takes one receipt, and no -o.": into and (output or later),
        "--into writes Markdown.": into and chosen not in ("md", "card"),
        "--tag goes with --into.": tag and not into,
        "--check needs the file to check: give -o FILE or --into FILE.": check and not target,
        "--key, --artifacts and --plan go with --check.": (
            not check and (key, artifacts, plan) != (None, None, None)
        ),
        "--json prints JSON; give -o FILE for that format.": (
            as_json and not target and chosen != "json"
        ),
    }
    for message, made in misuses.items():
        if made:
            raise BadInput(message)

    paths = [receipt, later] if later else [receipt]
    if check:
        _require_verified(paths, demands(key, artifacts, plan), as_json)
    first, *second = map(sound_receipt, paths)
    if into:
        text = reporting.filled(first, into, tag)
    elif second and not (target or form or as_json):
        return _show_changes(first, second[0])
    elif second:
        text = reporting.render_changes(first, second[0], chosen)
    else:
        text = reporting.render(first, chosen)

    if target is None:
        return typer.echo(text.encode(), nl=False)
    if check:
        reporting.check_text(text, target)
        done = f"{target} matches {' and '.join(map(str, paths))}."
    elif into:
        done = f"Updated {into}." if reporting.update(text, into) else f"{into} is up to date."
    else:
        reporting.write_text(text, target, chosen)
        done = f"Wrote {target}."
    if as_json:
        return terminal.emit({"passed": True, "report": target, "checked": check})
    return terminal.say(done)


def _require_verified(paths: list[Path], demanded: "Demands", as_json: bool) -> None:
    from quantledger.cli import terminal
    from quantledger.pipeline.verify import verify

    for path in paths:
        found = verify(path, demanded)
        checks = found.checks + found.gates
        if not found.passed:
            faults = [
                f"  {each.name}: {' '.join(each.details)}".replace("\n", " ")
                for each in checks
                if each.outcome == "failed"
            ]
            raise Refused("\n".join([f"{path} does not verify.", *faults]))
        if not as_json:
            terminal.checks(checks)


def _show_changes(before: "Receipt", after: "Receipt") -> None:
    from quantledger.cli import terminal
    from quantledger.reports import changes, changes_report

    found = changes.compare(before.predicate, after.predicate)
    for caveat in found.caveats:
        terminal.mark("overridden", f"{caveat.kind}: {caveat.text}")
    for _, table in changes_report.tables(found):
        terminal.table(table)
    terminal.say(changes_report.scope(found))
