"""The stages that make files, each as one command: convert, quantize, heal, transplant and exec."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.help import examples
from quantledger.cli.options import (
    Calibration,
    Output,
    Reference,
    RunOptions,
    Settings,
    runs_stages,
)

app = typer.Typer()


@app.command(epilog=examples("convert checkpoint/ -o converted.gguf"))
@runs_stages
def convert(
    options: RunOptions,
    source: Annotated[
        str, Argument(metavar="HF_ID_OR_FOLDER", help="owner/repo on the hub, or a folder like it.")
    ],
    output: Output,
    type_name: Annotated[
        str | None, Option("--type", metavar="TYPE", help="F16 (default), BF16 or F32.")
    ] = None,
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
        "source": plan.input(model_address(source)),
        "type": type_name,
        "converter": converter and plan.input(converter),
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        done.show()


@app.command(
    epilog=examples(
        "quantize f16.gguf --type Q4_0 --calibration calibration.txt -o q4.gguf",
        "quantize f16.gguf --type Q4_0 --tensor-type ffn_down=Q8_0 -o mixed.gguf",
    )
)
@runs_stages
def quantize(
    options: RunOptions,
    model: Annotated[str, Argument(metavar="MODEL", help="An unquantized GGUF.")],
    type_name: Annotated[
        str, Option("--type", metavar="TYPE", help="Such as Q4_0, Q4_K_M or IQ4_XS.")
    ],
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
        "model": plan.input(model),
        "type": type_name,
        "calibration": plan.each(calibration),
        "imatrix": imatrix and plan.input(imatrix),
        "tensor_types": tensor_type,
        "output": str(output),
    }
    with single_stage(plan, table, options, settings) as done:
        done.show()


@app.command(
    epilog=examples(
        "heal q4.gguf --reference f16.gguf --calibration calibration.txt -o healed.gguf"
    )
)
@runs_stages
def heal(
    options: RunOptions,
    quant: Annotated[str, Argument(metavar="QUANT", help="A quantized GGUF, made by any tool.")],
    reference: Reference,
    output: Output,
    calibration: Calibration = None,
    tensors: Annotated[
        list[str] | None, Option(metavar="REGEX", help="Heal only the tensors that match.")
    ] = None,
    method: Annotated[
        str | None,
        Option(metavar="full|scales", help="Solve codes and scales (the default), or only scales."),
    ] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="How many calibration tokens to use.")
    ] = None,
    ctx: Annotated[int | None, Option(metavar="N", help="Tokens in a calibration window.")] = None,
    settings: Settings = None,
) -> None:
    """Bring a quant closer to its reference, with the same types and size.

    Without --calibration, it calibrates on text that the reference writes.
    """
    from quantledger.cli.single import new_plan, single_stage
    from quantledger.stages.healing.metrics import HealMetrics

    plan = new_plan("heal")
    table = {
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
        healed = HealMetrics.model_validate(done.audit.fresh_record("heal/tensors").metrics)
        untouched = Counter((tensor.type, tensor.reason) for tensor in healed.untouched)
        done.show(
            f"{healed.replaced} of {len(healed.tensors)} solved tensors were replaced.",
            *(
                f"Untouched ({reason}): {count} of type {kind}. --json lists them."
                for (kind, reason), count in untouched.items()
            ),
        )


@app.command(epilog=examples("transplant q4.gguf --from q8.gguf --tensors ffn_down -o mixed.gguf"))
@runs_stages
def transplant(
    options: RunOptions,
    base: Annotated[str, Argument(metavar="BASE", help="The GGUF to copy.")],
    donor: Annotated[str, Option("--from", metavar="DONOR", help="A GGUF, or a tensor file.")],
    tensors: Annotated[list[str], Option(metavar="REGEX", help="The tensors that may change.")],
    output: Output,
    side: Annotated[
        list[str] | None, Option(metavar="SUFFIX", help="A side file of BASE, such as .experts.")
    ] = None,
) -> None:
    """Copy a model, with some of its tensors taken from another.

    It proves that the rest are unchanged.
    """
    from quantledger.cli.single import new_plan, single_stage

    plan = new_plan("transplant")
    name = plan.input(base)
    plan.inputs[name]["side"] = side or []
    table = {
        "base": name,
        "donor": plan.input(donor),
        "tensors": tensors,
        "output": str(output),
    }
    with single_stage(plan, table, options) as done:
        done.show(
            "{replaced} tensors replaced; {untouched} are bit-identical.".format(**done.metrics)
        )


@app.command(
    "exec",
    context_settings={"allow_interspersed_args": False},
    epilog=examples("exec --in prompt.txt --out sorted.txt -- sort -o sorted.txt prompt.txt"),
)
@runs_stages
def exec_command(
    options: RunOptions,
    argv: Annotated[list[str], Argument(metavar="-- CMD...", help="It runs without a shell.")],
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
            done.show()
