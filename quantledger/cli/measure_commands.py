"""The stages that measure, each as one command: kld, compare and disjoint."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from quantledger.cli.options import RunOptions, Settings, runs_stages
from quantledger.errors import BadInput

app = typer.Typer()

Ctx = Annotated[int, Option(help="Tokens in a window.")]
Prompt = Annotated[int | None, Option(help="How many of them are context only. Half, by default.")]
Windows = Annotated[int | None, Option(help="At most this many windows.")]


@app.command()
@runs_stages
def kld(
    options: RunOptions,
    candidates: Annotated[list[str] | None, Argument(metavar="CANDIDATE...")] = None,
    reference: Annotated[str | None, Option(metavar="MODEL")] = None,
    text: Annotated[str | None, Option(metavar="FILE", help="Text, JSONL, or a folder.")] = None,
    ctx: Ctx = 512,
    prompt: Prompt = None,
    windows: Windows = None,
    worst: Annotated[int, Option(min=0, help="Show this many of the worst tokens.")] = 3,
    logits: Annotated[str | None, Option(metavar="CAND.npy", help="Rows by vocabulary.")] = None,
    reference_logits: Annotated[str | None, Option(metavar="REF.npy")] = None,
    settings: Settings = None,
) -> None:
    """Measure teacher-forced KL(reference ‖ candidate), in nats.

    Exits 1 if the text overlaps what the ledger knows that a candidate was calibrated on.
    """
    from quantledger.cli import measurements
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("kld")
    table: dict[str, Any]
    if logits and reference_logits and not (candidates or reference or text):
        table = {
            "kind": "kld-logits",
            "candidate_logits": plan.input(logits),
            "reference_logits": plan.input(reference_logits),
        }
        with single_stage(plan, table, options, settings) as done:
            return measurements.show_logits(done, options.as_json)
    if logits or reference_logits or not (candidates and reference and text):
        raise BadInput(
            "Give either CANDIDATE... --reference MODEL --text FILE,"
            " or --logits CAND.npy --reference-logits REF.npy."
        )
    table = measurements.kld_table(plan, candidates, reference, text, options)
    table |= {"ctx": ctx, "prompt": prompt, "windows": windows}
    with single_stage(plan, table, options, settings) as done:
        return measurements.show_divergence(done, plan, worst, options.as_json)


@app.command()
@runs_stages
def compare(
    options: RunOptions,
    reference: str,
    quants: Annotated[list[str], Argument(metavar="QUANT...", help="Files, or hf://repo/file.")],
    text: Annotated[str, Option(metavar="FILE", help="Text, JSONL, or a folder.")],
    ctx: Ctx = 512,
    prompt: Prompt = None,
    windows: Windows = None,
    receipt: Annotated[Path, Option("--output", "-o", help="The receipt.")] = Path(
        "compare.receipt.json"
    ),
    settings: Settings = None,
) -> None:
    """Compare quants of one model: size, bits per weight, KLD, and which are worth their size."""
    from quantledger.cli import measurements
    from quantledger.cli.single import new_plan, single_stage
    from quantledger.pipeline.receipts import is_envelope, require_ours

    require_ours(receipt, is_envelope)
    plan = new_plan("compare")
    table = measurements.kld_table(plan, quants, reference, text, options)
    table |= {"ctx": ctx, "prompt": prompt, "windows": windows}
    for name in set(table["candidates"]) - {table["reference"]}:
        plan.inputs[name]["derived_from"] = [table["reference"]]
    with single_stage(plan, table, options, settings) as done:
        measurements.show_comparison(done, plan, receipt, options.as_json)


@app.command()
@runs_stages
def disjoint(
    options: RunOptions,
    calibration: str,
    evaluation: Annotated[list[str], Argument(metavar="EVAL...")],
    tokenizer: Annotated[
        str | None, Option(metavar="MODEL", help="Without one, the files hold token ids.")
    ] = None,
    n: Annotated[int, Option("-n", help="Tokens in an n-gram.")] = 16,
    settings: Settings = None,
) -> None:
    """Find token n-grams that evaluation data shares with calibration data. Exits 1 on any."""
    from quantledger.cli import measurements
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("disjoint")
    table = {
        "kind": "disjoint",
        "calibration": plan.input(calibration),
        "text": list(dict.fromkeys(plan.each(evaluation))),
        "tokenizer": tokenizer and plan.input(tokenizer),
        "n": n,
    }
    with single_stage(plan, table, options, settings) as done:
        measurements.show_overlap(done, plan, options.as_json)
