"""The stages that make files, each as one command: convert, quantize, heal, transplant and exec."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.options import (
    Output,
    RunOptions,
    Settings,
    runs_stages,
)

app = typer.Typer()

Calibration = Annotated[
    list[str] | None, Option(metavar="TEXT...", help="Text files, JSONL files or folders of them.")
]


@app.command()
@runs_stages
def convert(
    options: RunOptions,
    source: Annotated[str, Argument(metavar="HF_ID_OR_FOLDER")],
    output: Output,
    type_name: Annotated[str | None, Option("--type", help="F16 (default), BF16 or F32.")] = None,
    converter: Annotated[
        str | None, Option(metavar="PATH", help="Run this convert_hf_to_gguf.py instead.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Convert a safetensors model to GGUF."""
    from quantledger.cli.single import new_plan, single_stage
    from quantledger.pipeline.hub import model_address

    plan = new_plan("convert")
    table = {
        "kind": "convert",
        "source": plan.input(model_address(source)),
        "type": type_name,
        "converter": converter and plan.input(converter),
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        done.show_outputs(options.as_json)


@app.command()
@runs_stages
def quantize(
    options: RunOptions,
    model: str,
    type_name: Annotated[str, Option("--type", help="Such as Q4_0 or Q4_K_M.")],
    output: Output,
    calibration: Calibration = None,
    imatrix: Annotated[str | None, Option(metavar="FILE", help="An importance matrix.")] = None,
    tensor_type: Annotated[
        list[str] | None, Option(metavar="PATTERN=TYPE", help="Another type for some tensors.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Quantize a GGUF, with an importance matrix if you give text or one."""
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("quantize")
    table = {
        "kind": "quantize",
        "model": plan.input(model),
        "type": type_name,
        "calibration": plan.each(calibration),
        "imatrix": imatrix and plan.input(imatrix),
        "tensor_types": tensor_type,
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        done.show_outputs(options.as_json)


@app.command()
@runs_stages
def heal(
    options: RunOptions,
    quant: str,
    reference: Annotated[str, Option(metavar="MODEL", help="The model that it was made from.")],
    output: Output,
    calibration: Calibration = None,
    tensors: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Heal only the tensors that match.")
    ] = None,
    method: Annotated[str | None, Option(help="full (default) or scales.")] = None,
    tokens: Annotated[int | None, Option(help="How many calibration tokens to use.")] = None,
    ctx: Annotated[int | None, Option(help="Tokens in a calibration window.")] = None,
    settings: Settings = None,
) -> None:
    """Bring a quant closer to its reference, with the same types and size."""
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage
    from quantledger.stages.healing.metrics import HealMetrics

    plan = new_plan("heal")
    table = {
        "kind": "heal",
        "model": plan.input(quant),
        "reference": plan.input(reference),
        "calibration": plan.each(calibration),
        "tensors": tensors,
        "method": method,
        "tokens": tokens,
        "ctx": ctx,
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        done.show_outputs(options.as_json)
    if not options.as_json:
        healed = HealMetrics.model_validate(done.audit.fresh_record("heal/tensors").metrics)
        terminal.say(f"{healed.replaced} of {len(healed.tensors)} solved tensors were replaced.")
        for (kind, reason), count in Counter((t.type, t.reason) for t in healed.untouched).items():
            terminal.say(f"{count} {kind} tensors are untouched ({reason}); --json lists them.")


@app.command()
@runs_stages
def transplant(
    options: RunOptions,
    base: str,
    donor: Annotated[str, Option("--from", metavar="DONOR", help="A GGUF, or a tensor file.")],
    tensors: Annotated[list[str], Option(metavar="REGEX", help="The tensors that may change.")],
    output: Output,
    side: Annotated[
        list[str] | None, Option(metavar="SUFFIX", help="A side file of BASE, such as .experts.")
    ] = None,
) -> None:
    """Copy a model with some tensors from another, and prove that the rest are unchanged."""
    from quantledger.cli import terminal
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("transplant")
    name = plan.input(base)
    plan.inputs[name]["side"] = side or []
    table = {
        "kind": "transplant",
        "base": name,
        "donor": plan.input(donor),
        "tensors": tensors,
        "output": str(output),
    }
    with single_stage(plan, table, options) as done:
        done.show_outputs(options.as_json)
    if not options.as_json:
        counts = done.document()
        terminal.say(
            f"{counts['replaced']} tensors replaced; {counts['untouched']} are bit-identical."
        )


@app.command("exec", context_settings={"allow_interspersed_args": False})
@runs_stages
def exec_command(
    options: RunOptions,
    argv: Annotated[list[str], Argument(metavar="-- CMD...")],
    inputs: Annotated[
        list[str] | None, Option("--in", metavar="PATH", help="What it reads.")
    ] = None,
    outputs: Annotated[
        list[Path] | None, Option("--out", metavar="PATH", help="What it writes.")
    ] = None,
    calibration: Annotated[
        list[str] | None, Option(metavar="TEXT", help="What it calibrates a model on.")
    ] = None,
) -> None:
    """Run any command under the watchdog, and record it."""
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("exec")
    table = {
        "kind": "command",
        "argv": argv,
        "inputs": plan.each(inputs),
        "outputs": [str(path) for path in outputs or ()],
        "calibration": plan.each(calibration) or None,
    }
    with single_stage(plan, table, options, always=True) as done:
        if options.as_json:
            done.show_outputs(as_json=True)
