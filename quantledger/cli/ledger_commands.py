"""log, show, why, gc, and the commands under `ledger`."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.help import SectionedGroup, examples
from quantledger.cli.options import AsJson, WorkspacePath
from quantledger.errors import BadInput

app = typer.Typer()
ledger_app = typer.Typer(
    cls=SectionedGroup,
    no_args_is_help=True,
    help="Check the ledger, or merge it with others.",
    epilog=examples("ledger check"),
)
app.add_typer(ledger_app, name="ledger")


@app.command(epilog=examples("log -n 10", "log --stage healed --json"))
def log(
    stage: Annotated[str | None, Option(metavar="NAME", help="Only this stage's records.")] = None,
    limit: Annotated[
        int, Option("--limit", "-n", min=0, max=10**9, metavar="N", help="How many; 0 is all.")
    ] = 50,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """List the newest records, failed attempts too."""
    from quantledger.cli import records, terminal
    from quantledger.pipeline.opening import open_existing

    with open_existing(workspace) as opened:
        entries = list(islice(opened.ledger.history(stage), limit or None))
    if as_json:
        terminal.emit({"records": [records.document(entry) for entry in entries]})
    else:
        terminal.table(records.log_table(entries))


@app.command(epilog=examples("show 1"))
def show(
    label: Annotated[
        str, Argument(metavar="ID", help="A record's number, or the start of its hash.")
    ],
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Show one record."""
    from quantledger.cli import records, terminal
    from quantledger.pipeline.opening import open_existing

    with open_existing(workspace) as opened:
        entry = opened.ledger.find(label)
    if as_json:
        terminal.emit(records.document(entry))
    else:
        records.show(entry, opened.logs)


@app.command(epilog=examples("why healed.gguf"))
def why(
    file: Annotated[Path, Argument(metavar="FILE", help="Any input or output of a stage.")],
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Draw a file's lineage.

    It is found by its digest, whatever its name.
    """
    from quantledger.cli import records, terminal
    from quantledger.pipeline.history import story
    from quantledger.pipeline.opening import open_existing

    with open_existing(workspace) as opened:
        lines, readers = story(file, opened)
    if as_json:
        lineage = [
            {
                "depth": line.depth,
                "role": line.role,
                "path": line.artifact.path,
                "sha256": line.artifact.sha256,
                "made_by": line.made_by and records.document(line.made_by),
            }
            for line in lines
        ]
        terminal.emit({"lineage": lineage, "read_by": [entry.label for entry in readers]})
    else:
        records.draw(lines, readers)


@app.command(epilog=examples("gc --yes"))
def gc(
    yes: Annotated[bool, Option("--yes", "-y", help="Remove without asking.")] = False,
    salvaged: Annotated[
        bool, Option("--salvaged", help="Also what was saved from unfinished runs.")
    ] = False,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Free caches and superseded results inside the workspace.

    Records stay.
    """
    from quantledger.cli import terminal
    from quantledger.pipeline.gc import collect, find_garbage
    from quantledger.pipeline.opening import open_existing
    from quantledger.reports.text import Table, size

    with open_existing(workspace) as opened:
        garbage = find_garbage(opened, salvaged=salvaged)
        total = sum(each.size for each in garbage)
        if not as_json:
            rows = [[size(each.size), each.what, terminal.near(each.path)] for each in garbage]
            terminal.table(Table(["Size", "What", "Where"], rows))
        ask = bool(garbage) and not as_json and sys.stdin.isatty()
        removed = yes or (ask and typer.confirm(f"Remove these {size(total)}?"))
        if removed:
            collect(garbage, opened)
    if as_json:
        terminal.emit(
            {"removed": removed, "bytes": total, "entries": [vars(each) for each in garbage]}
        )
    elif removed or not garbage:
        terminal.say(f"Freed {size(total)}.")
    else:
        terminal.say(f"Nothing was removed. With --yes, this frees {size(total)}.")


@ledger_app.command(epilog=examples("ledger check receipt.json"))
def check(
    receipts: Annotated[
        list[Path] | None,
        Argument(metavar="[RECEIPT]...", help="Earlier receipts, which show a rewritten history."),
    ] = None,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Find any edited, removed, reordered or inserted record."""
    from quantledger.cli import terminal
    from quantledger.ledger import integrity
    from quantledger.pipeline.opening import open_existing
    from quantledger.pipeline.verify import sound_receipt
    from quantledger.pipeline.workspace import Workspace

    earlier = [sound_receipt(path).predicate for path in receipts or ()]
    # Against a receipt, a ledger that is gone altogether is a cut tail like any other.
    with Workspace.open(workspace, Path.cwd()) if earlier else open_existing(workspace) as opened:
        found = integrity.check(opened.ledger, earlier)
        if not found.records and any(opened.logs.glob("*.log")):
            found.problems.append("Stages have run in this workspace, but the ledger is empty.")
    if as_json:
        terminal.emit({"passed": not found.problems} | vars(found))
    else:
        for problem in found.problems:
            terminal.mark("failed", problem)
        if not found.problems:
            terminal.mark("passed", f"All {found.records:,} records are intact and in order.")
    raise typer.Exit(1 if found.problems else 0)


@ledger_app.command(epilog=examples("ledger export -o laptop.jsonl"))
def export(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A JSON Lines file.")],
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Write every record to a file, for `ledger import` on another machine."""
    from quantledger.cli import terminal
    from quantledger.ledger.exchange import export_records, is_export_of
    from quantledger.pipeline.generated import require_ours
    from quantledger.pipeline.opening import open_existing

    with open_existing(workspace) as opened:
        require_ours(output, lambda path: is_export_of(opened.ledger, path))
        count = export_records(opened.ledger, output)
    if as_json:
        terminal.emit({"exported": count, "path": output})
    else:
        terminal.say(f"Wrote {count:,} records to {output}.")


@ledger_app.command("import", epilog=examples("ledger import laptop.jsonl --workspace merged"))
def import_command(
    file: Annotated[Path, Argument(metavar="FILE", help="What `ledger export` wrote.")],
    origin: Annotated[
        str | None, Option(metavar="NAME", help="A name for that ledger; by default the file's.")
    ] = None,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Merge in records from another ledger.

    Those that are already here are skipped.
    """
    from quantledger.cli import terminal
    from quantledger.ledger.exchange import IMPORT_KIND, import_records
    from quantledger.pipeline.notes import note
    from quantledger.pipeline.workspace import Workspace

    if not file.is_file() or not file.stat().st_size:
        raise BadInput(f"{file} is missing or empty.")
    origin = origin or file.stem
    with Workspace.open(workspace, Path.cwd(), create=True) as opened:
        count = import_records(opened.ledger, file, origin, note(IMPORT_KIND, {}, Path.cwd()))
    if as_json:
        terminal.emit({"imported": count, "origin": origin})
    else:
        terminal.say(f'Imported {count:,} new records from "{origin}".')
