"""inspect, diff, equivalent, patch, prune-experts and explain."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.help import SectionedGroup, examples
from quantledger.cli.options import (
    AsJson,
    Calibration,
    Output,
    Reference,
    RunOptions,
    Settings,
    WorkspacePath,
    runs_stages,
)

app = typer.Typer()
patch_app = typer.Typer(
    cls=SectionedGroup,
    no_args_is_help=True,
    help="Ship only the tensors that changed.",
    epilog=examples("patch export q4.gguf healed.gguf -o patch.gguf"),
)
app.add_typer(patch_app, name="patch")

Base = Annotated[str, Argument(metavar="BASE", help="The GGUF that people already have.")]


@app.command(epilog=examples("inspect healed.gguf", "inspect healed.gguf --check --tensors"))
def inspect(
    model: Annotated[Path, Argument(metavar="MODEL", help="A GGUF, or the first shard of one.")],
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
    """Describe a GGUF: its contents, its origin, and what was measured on it."""
    from quantledger.cli import inspection, terminal

    found = inspection.Inspection(model, tensors=tensors, metadata=metadata, check=check)
    if found.model and not no_story:
        found.look_up_story(receipt, workspace)
    if as_json:
        terminal.emit(found.document())
    else:
        found.show()
    terminal.exit_by(found.checks)


@app.command(epilog=examples("diff q4.gguf healed.gguf --numeric  # exits 1"))
def diff(
    a: Annotated[Path, Argument(metavar="A", help="A GGUF.")],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
    numeric: Annotated[
        bool, Option("--numeric", help="Also give the error of each changed tensor.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compare the metadata and the tensors of two GGUFs.

    It exits 1 if they differ.
    """
    from quantledger.cli import terminal
    from quantledger.cli.differences import Differences

    found = Differences(a, b, numeric=numeric)
    if as_json:
        terminal.emit(found.document())
    else:
        found.show()
    raise typer.Exit(0 if found.same else 1)


@app.command(epilog=examples("equivalent relabelled.gguf --measured q8.gguf"))
@runs_stages
def equivalent(
    options: RunOptions,
    model: Annotated[str, Argument(metavar="MODEL", help="The split or relabelled GGUF.")],
    measured: Annotated[str, Option(metavar="MODEL", help="The file that was measured.")],
    settings: Settings = None,
) -> None:
    """Record that a split or relabelled file is the same model as another.

    It exits 1 if it is not.
    """
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("equivalent")
    table = {"model": plan.input(model), "measured": plan.input(measured)}
    with single_stage(plan, table, options, settings) as done:
        found = done.document()
    if options.as_json:
        return terminal.emit(found)
    terminal.mark("passed", f"{model} has the tensors, tokenizer and architecture of {measured}.")
    if found["differing_keys"]:
        terminal.say(f"  These keys differ: {', '.join(found['differing_keys'])}.")
    return None


@patch_app.command("export", epilog=examples("patch export q4.gguf healed.gguf -o patch.gguf"))
@runs_stages
def export_patch(
    options: RunOptions,
    base: Base,
    result: Annotated[str, Argument(metavar="RESULT", help="The GGUF that they should get.")],
    output: Output,
) -> None:
    """Write what RESULT does not share with BASE, as a small GGUF.

    It is bound to the digests of both.
    """
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("patch-export")
    table = {
        "base": plan.input(base),
        "result": plan.input(result),
        "output": str(output),
    }
    with single_stage(plan, table, options) as done:
        found = done.metrics
        done.show(
            f"It holds {found['changed']} changed and {found['added']} added tensors,"
            f" in {found['size'] / found['result_size']:.1%} of the size of {result}."
        )


@patch_app.command("apply", epilog=examples("patch apply q4.gguf patch.gguf -o rebuilt.gguf"))
@runs_stages
def apply_patch(
    options: RunOptions,
    base: Base,
    patch: Annotated[str, Argument(metavar="PATCH", help="What `patch export` wrote.")],
    output: Output,
) -> None:
    """Rebuild a patch's result from BASE, bit for bit.

    It exits 1 on any other base.
    """
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("patch-apply")
    table = {
        "base": plan.input(base),
        "patch": plan.input(patch),
        "output": str(output),
    }
    with single_stage(plan, table, options) as done:
        done.show()


@app.command(
    "prune-experts",
    epilog=examples(
        "prune-experts moe.gguf --calibration calibration.txt --share 0.9 -o pruned.gguf"
    ),
)
@runs_stages
def prune_experts(
    options: RunOptions,
    model: Annotated[str, Argument(metavar="MODEL", help="A mixture of experts.")],
    output: Output,
    calibration: Calibration = None,
    imatrix: Annotated[
        str | None, Option(metavar="FILE", help="Take the routing from this, and not from text.")
    ] = None,
    share: Annotated[
        float | None,
        Option(
            "--share",
            metavar="SHARE",
            help="The share of the routing mass to cover in every layer, such as 0.95.",
        ),
    ] = None,
    keep: Annotated[
        int | None, Option(metavar="N", help="Or else, how many experts to keep.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Keep only the experts that calibration text is most often routed to."""
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("prune-experts")
    table = {
        "model": plan.input(model),
        "calibration": plan.each(calibration),
        "imatrix": imatrix and plan.input(imatrix),
        "share": share,
        "keep": keep,
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        found = done.metrics
        done.show(
            f"Each layer keeps {found['kept']} of {found['experts']} experts, which cover at least"
            f" {found['least_covered']:.1%} of its routing mass."
            f" The file is {found['size'] / found['source_size']:.1%} of the size."
        )


@app.command(
    epilog=examples("explain q4.gguf healed.gguf --reference f16.gguf --prompt-file prompt.txt")
)
@runs_stages
def explain(
    options: RunOptions,
    candidates: Annotated[list[str], Argument(metavar="CANDIDATE...", help="Quantized GGUFs.")],
    reference: Reference,
    prompt_file: Annotated[str, Option(metavar="FILE", help="The prompt, as plain text.")],
    top: Annotated[int | None, Option(metavar="N", help="How many next tokens to show.")] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="How many tokens to generate at most.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Do not use the chat template.")] = False,
    settings: Settings = None,
) -> None:
    """Show how models answer one prompt: next tokens, greedy reply, and loops."""
    from quantledger.cli.explanations import show_explanation
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("explain")
    table = {
        "reference": plan.input(reference),
        "candidates": plan.each(candidates),
        "prompt": plan.input(prompt_file),
        "top": top,
        "tokens": tokens,
        "chat": not raw,
    }
    with single_stage(plan, table, options, settings) as done:
        show_explanation(done, [reference, *candidates])
