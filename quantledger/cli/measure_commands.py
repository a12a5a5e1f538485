"""The stages that measure, each as one command: kld, compare and disjoint."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from quantledger.cli.help import examples
from quantledger.cli.options import RunOptions, Settings, runs_stages
from quantledger.cli.signing import KeyPath, signing_key
from quantledger.errors import BadInput

if TYPE_CHECKING:
    from quantledger.pipeline.single import SinglePlan

app = typer.Typer()

Ctx = Annotated[int, Option(metavar="N", help="Tokens in a window.")]
Prompt = Annotated[
    int | None, Option(metavar="N", help="How many of them are context only. Half, by default.")
]
Windows = Annotated[
    int | None, Option(metavar="N", help="At most this many windows. By default, all of the text.")
]

_TEXT = "Held-out text: a text file, a JSONL file, or a folder of them."


@app.command(
    epilog=examples(
        "kld q4.gguf healed.gguf --reference f16.gguf --text heldout.txt --windows 32",
        "kld --logits candidate.npy --reference-logits reference.npy",
    )
)
@runs_stages
def kld(
    options: RunOptions,
    candidates: Annotated[
        list[str] | None, Argument(metavar="[CANDIDATE]...", help="Quantized GGUFs.")
    ] = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The unquantized GGUF.")] = None,
    text: Annotated[str | None, Option(metavar="FILE", help=_TEXT)] = None,
    ctx: Ctx = 512,
    prompt: Prompt = None,
    windows: Windows = None,
    worst: Annotated[
        int, Option(min=0, metavar="N", help="Show this many of the worst tokens.")
    ] = 3,
    logits: Annotated[
        str | None,
        Option(metavar="CAND.npy", help="Instead of models: logits, rows by vocabulary."),
    ] = None,
    reference_logits: Annotated[
        str | None, Option(metavar="REF.npy", help="The logits to compare them with.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Measure teacher-forced KL(reference ‖ candidate), in nats.

    It exits 1 if the text overlaps what the ledger knows that a candidate was calibrated on.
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
            return measurements.show_logits(done)
    if logits or reference_logits or not (candidates and reference and text):
        raise BadInput(
            "Give either CANDIDATE... --reference MODEL --text FILE,"
            " or --logits CAND.npy --reference-logits REF.npy."
        )
    table = _kld_table(plan, candidates, reference, text, options)
    table |= {"ctx": ctx, "prompt": prompt, "windows": windows}
    with single_stage(plan, table, options, settings) as done:
        return measurements.show_divergence(done, plan, worst)


@app.command(
    epilog=examples("compare f16.gguf q4.gguf healed.gguf --text heldout.txt --windows 32")
)
@runs_stages
def compare(
    options: RunOptions,
    reference: Annotated[str, Argument(metavar="REFERENCE", help="The unquantized GGUF.")],
    quants: Annotated[list[str], Argument(metavar="QUANT...", help="Files, or hf://repo/file.")],
    text: Annotated[str, Option(metavar="FILE", help=_TEXT)],
    ctx: Ctx = 512,
    prompt: Prompt = None,
    windows: Windows = None,
    receipt: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The receipt to write.")
    ] = Path("compare.receipt.json"),
    sign: KeyPath = None,
    settings: Settings = None,
) -> None:
    """Compare quants of one model by size and KLD, and write a receipt."""
    from quantledger.cli import measurements
    from quantledger.cli.single import new_plan, single_stage
    from quantledger.gates.judge import judge
    from quantledger.pipeline.audits import Judged, write_receipt
    from quantledger.pipeline.envelopes import is_envelope
    from quantledger.pipeline.generated import require_ours

    require_ours(receipt, is_envelope)
    plan, key = new_plan("compare"), signing_key(sign)
    table = _kld_table(plan, quants, reference, text, options)
    table |= {"ctx": ctx, "prompt": prompt, "windows": windows}
    for name in set(table["candidates"]) - {table["reference"]}:
        plan.inputs[name]["derived_from"] = [table["reference"]]
    with single_stage(plan, table, options, settings) as done:
        judged = Judged(done.audit, judge(done.audit))
        write_receipt(judged, done.run.workspace, receipt, key)
        measurements.show_comparison(done, plan, judged.verdicts, receipt)


@app.command(epilog=examples("disjoint calibration.txt heldout.txt --tokenizer f16.gguf"))
@runs_stages
def disjoint(
    options: RunOptions,
    calibration: Annotated[str, Argument(metavar="CALIBRATION", help="A file or a folder.")],
    evaluation: Annotated[list[str], Argument(metavar="EVAL...", help="Files or folders.")],
    tokenizer: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="A GGUF to tokenize text with. Without one, the files hold token ids.",
        ),
    ] = None,
    n: Annotated[int, Option("-n", metavar="N", help="Tokens in an n-gram.")] = 16,
    settings: Settings = None,
) -> None:
    """Find token n-grams that evaluation data shares with calibration data.

    It exits 1 if there are any.
    """
    from quantledger.cli import measurements
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("disjoint")
    table = {
        "calibration": plan.input(calibration),
        "text": list(dict.fromkeys(plan.each(evaluation))),
        "tokenizer": tokenizer and plan.input(tokenizer),
        "n": n,
    }
    with single_stage(plan, table, options, settings) as done:
        measurements.show_overlap(done, plan)


def _kld_table(
    plan: "SinglePlan", candidates: list[str], reference: str, text: str, options: RunOptions
) -> dict[str, Any]:
    from quantledger.pipeline.workspace import Workspace

    names, teacher = list(dict.fromkeys(plan.each(candidates))), plan.input(reference)
    table = {"kind": "kld", "candidates": names, "reference": teacher, "text": plan.input(text)}
    with Workspace.open(options.workspace, plan.root, create=True) as workspace:
        plan.declare_from_ledger(names, teacher, workspace)
    return table
