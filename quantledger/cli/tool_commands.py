"""inspect, diff, equivalent, patch, prune-experts and explain."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.model_commands import Calibration
from quantledger.cli.options import (
    AsJson,
    Output,
    RunOptions,
    Settings,
    WorkspacePath,
    runs_stages,
)

app = typer.Typer()
patch_app = typer.Typer(no_args_is_help=True, help="Ship only the tensors that changed.")
app.add_typer(patch_app, name="patch")


@app.command()
def inspect(
    model: Path,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor.")] = False,
    metadata: Annotated[bool, Option("--metadata", help="List every key.")] = False,
    check: Annotated[
        bool, Option("--check", help="Read all of it, and exit 1 if it is not sound.")
    ] = False,
    receipt: Annotated[
        Path | None, Option(metavar="FILE", help="Take its story from here, not from the ledger.")
    ] = None,
    no_story: Annotated[
        bool, Option("--no-story", help="Do not hash it to look up its records.")
    ] = False,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Describe a GGUF: what is in it, where it came from, and what was measured on it."""
    from quantledger.cli import inspection, terminal

    found = inspection.Inspection(model, tensors=tensors, metadata=metadata, check=check)
    if found.model and not no_story:
        found.look_up_story(receipt, workspace)
    if as_json:
        terminal.emit(found.document())
    else:
        found.show()
    terminal.exit_by(found.checks)


@app.command()
def diff(
    a: Path,
    b: Path,
    numeric: Annotated[
        bool, Option("--numeric", help="Also give the error of each changed tensor.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare the metadata and the tensors of two GGUFs. Exits 1 if they differ."""
    from quantledger.cli import terminal
    from quantledger.cli.differences import Differences

    found = Differences(a, b, numeric=numeric)
    if as_json:
        terminal.emit(found.document())
    else:
        found.show()
    raise typer.Exit(0 if found.same else 1)


@app.command()
@runs_stages
def equivalent(
    options: RunOptions,
    model: str,
    measured: Annotated[str, Option(metavar="MODEL", help="The file that was measured.")],
    settings: Settings = None,
) -> None:
    """Record that a split or relabelled file is the same model as another. Exits 1 if not."""
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("equivalent")
    table = {"kind": "equivalent", "model": plan.input(model), "measured": plan.input(measured)}
    with single_stage(plan, table, options, settings) as done:
        found = done.document()
    if options.as_json:
        return terminal.emit(found)
    terminal.mark("passed", f"{model} has the tensors, tokenizer and architecture of {measured}.")
    if found["differing_keys"]:
        terminal.say(f"  These keys differ: {', '.join(found['differing_keys'])}.")
    return None


@patch_app.command("export")
@runs_stages
def export_patch(options: RunOptions, base: str, result: str, output: Output) -> None:
    """Write what RESULT does not share with BASE, as a small GGUF that is bound to both."""
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("patch-export")
    table = {
        "kind": "patch-export",
        "base": plan.input(base),
        "result": plan.input(result),
        "output": str(output),
    }
    with single_stage(plan, table, options) as done:
        done.show_outputs(options.as_json)
    if not options.as_json:
        found = done.document()
        terminal.say(
            f"It holds {found['changed']} changed and {found['added']} added tensors,"
            f" in {found['size'] / found['result_size']:.1%} of the size of {result}."
        )


@patch_app.command("apply")
@runs_stages
def apply_patch(options: RunOptions, base: str, patch: str, output: Output) -> None:
    """Rebuild a patch's result from BASE, bit for bit. Exits 1 on any other base."""
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("patch-apply")
    table = {
        "kind": "patch-apply",
        "base": plan.input(base),
        "patch": plan.input(patch),
        "output": str(output),
    }
    with single_stage(plan, table, options) as done:
        done.show_outputs(options.as_json)


@app.command("prune-experts")
@runs_stages
def prune_experts(
    options: RunOptions,
    model: str,
    output: Output,
    calibration: Calibration = None,
    imatrix: Annotated[
        str | None, Option(metavar="FILE", help="Take the routing from this, and not from text.")
    ] = None,
    share: Annotated[
        float | None, Option(help="Of the routing mass to cover in every layer, such as 0.95.")
    ] = None,
    keep: Annotated[int | None, Option(help="Or else, how many experts to keep.")] = None,
    settings: Settings = None,
) -> None:
    """Keep only the experts that calibration text is most often routed to."""
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("prune-experts")
    table = {
        "kind": "prune-experts",
        "model": plan.input(model),
        "calibration": plan.each(calibration),
        "imatrix": imatrix and plan.input(imatrix),
        "share": share,
        "keep": keep,
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        done.show_outputs(options.as_json)
    if not options.as_json:
        found = done.document()
        terminal.say(
            f"Each layer keeps {found['kept']} of {found['experts']} experts, which cover at least"
            f" {found['least_covered']:.1%} of its routing mass."
            f" The file is {found['size'] / found['source_size']:.1%} of the size."
        )


@app.command()
@runs_stages
def explain(
    options: RunOptions,
    candidates: Annotated[list[str], Argument(metavar="CANDIDATE...")],
    reference: Annotated[str, Option(metavar="MODEL")],
    prompt_file: Annotated[str, Option(metavar="FILE", help="The prompt, as plain text.")],
    top: Annotated[int | None, Option(help="How many next tokens to show.")] = None,
    tokens: Annotated[int | None, Option(help="How many tokens to generate at most.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not use the chat template.")] = False,
    settings: Settings = None,
) -> None:
    """Show each model's top next tokens for one prompt, its greedy reply and how much it loops."""
    from quantledger.cli.explanations import show_explanation
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("explain")
    table = {
        "kind": "explain",
        "reference": plan.input(reference),
        "candidates": plan.each(candidates),
        "prompt": plan.input(prompt_file),
        "top": top,
        "tokens": tokens,
        "chat": not raw,
    }
    with single_stage(plan, table, options, settings) as done:
        show_explanation(done, [reference, *candidates], options.as_json)
