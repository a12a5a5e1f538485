"""keygen, receipt, sign, verify and reproduce."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from quantledger.cli.help import examples
from quantledger.cli.options import (
    DEFAULT_PLAN,
    AsJson,
    Junit,
    Output,
    PlanPath,
    RunOptions,
    WorkspacePath,
    runs_stages,
)
from quantledger.cli.signing import KeyPath, signing_key
from quantledger.errors import BadInput, Refused

if TYPE_CHECKING:
    from quantledger.pipeline.verify import Demands

app = typer.Typer()


def demands(key: Path | None, artifacts: str | None, plan: Path | None) -> "Demands":
    from quantledger.pipeline.verify import Demands

    if plan is None:
        return Demands(key, artifacts, None)
    from quantledger.pipeline.loading import load_plan

    return Demands(key, artifacts, load_plan(plan).protocol)


@app.command(epilog=examples("keygen release"))
def keygen(
    name: Annotated[str, Argument(metavar="NAME", help="The two files' path, less the suffix.")],
    as_json: AsJson = False,
) -> None:
    """Write a signing key, NAME.key, and its public half, NAME.pub."""
    from quantledger.cli import terminal
    from quantledger.ledger.signing import generate_keys

    private, public = Path(f"{name}.key"), Path(f"{name}.pub")
    key_id = generate_keys(private, public)
    if as_json:
        terminal.emit({"private": private, "public": public, "keyid": key_id})
    else:
        terminal.say(f"Wrote {private}, to keep secret, and {public}, to publish.")


@app.command(epilog=examples("receipt -o signed.json --sign release.key"))
def receipt(
    output: Output,
    plan: PlanPath = DEFAULT_PLAN,
    sign: KeyPath = None,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Judge the gates and write a receipt, signed if you give a key.

    It runs nothing, and exits 1 if a gate fails.
    """
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.opening import open_plan

    key = signing_key(sign)
    with open_plan(plan, workspace) as (loaded, opened):
        judged = audits.gate(loaded, opened)
        audits.write_receipt(judged, opened, output, key)
    if as_json:
        written = {"receipt": output, "signed": bool(key)}
        terminal.emit({"passed": judged.passed, **written, "gates": judged.verdicts})
    else:
        terminal.verdicts(judged.verdicts, plan)
        terminal.say(f"Wrote {output}, {'signed' if key else 'unsigned'}.")
    terminal.exit_by(judged.verdicts)


@app.command(epilog=examples("sign healed.gguf --key release.key"))
def sign(
    file: Annotated[Path, Argument(metavar="FILE", help="A model, or any other file.")],
    key: KeyPath = None,
    as_json: AsJson = False,
) -> None:
    """Write FILE.sig, a detached signature that `verify` checks."""
    from quantledger.cli import terminal
    from quantledger.pipeline.receipts import sign_file

    secret = signing_key(key)
    if secret is None:
        raise BadInput("Give --key NAME.key. `quantledger keygen NAME` makes one.")
    signature = sign_file(file, secret)
    if as_json:
        terminal.emit({"signature": signature})
    else:
        terminal.say(f"Wrote {terminal.near(signature)}.")


@app.command(
    epilog=examples(
        "verify signed.json --key release.pub --artifacts . --plan audit.toml",
        "verify healed.gguf.sig --key release.pub",
    )
)
def verify(
    receipts: Annotated[
        list[Path], Argument(metavar="RECEIPT...", help="Receipts, or FILE.sig signatures.")
    ],
    key: Annotated[Path | None, Option(metavar="NAME.pub", help="Demand this signature.")] = None,
    artifacts: Annotated[
        str | None, Option(metavar="DIR|hf://REPO@REV", help="Check the files there.")
    ] = None,
    plan: Annotated[
        Path | None, Option("--plan", metavar="PLAN", help="Demand this plan's gates and stages.")
    ] = None,
    junit: Junit = None,
    as_json: AsJson = False,
) -> None:
    """Check receipts, and the files and signatures that go with them.

    It needs no ledger and no engine, and executes nothing.
    """
    from quantledger.cli import terminal
    from quantledger.cli.ci import tell_ci
    from quantledger.pipeline import verify as verifier

    demanded = demands(key, artifacts, plan)
    found = {str(path): verifier.verify(path, demanded) for path in receipts}
    tell_ci({path: each.checks + each.gates for path, each in found.items()}, junit)
    passed = all(each.passed for each in found.values())
    if as_json:
        documents = [
            {"path": path, "passed": each.passed, "checks": each.checks, "gates": each.gates}
            for path, each in found.items()
        ]
        terminal.emit({"passed": passed, "receipts": documents})
    else:
        for path, each in found.items():
            terminal.checks(each.checks + each.gates)
            terminal.say(f"{path}: {'verified' if each.passed else 'refused'}.")
    raise typer.Exit(0 if passed else 1)


@app.command(epilog=examples("reproduce receipt.json --artifacts ."))
@runs_stages
def reproduce(
    options: RunOptions,
    receipt: Annotated[Path, Argument(metavar="RECEIPT", help="The audit to repeat.")],
    artifacts: Annotated[Path, Option(metavar="DIR", help="Where its inputs are.")] = Path(),
    into: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder to work in, and to keep.")
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, metavar="SHARE", help="The share by which a figure may differ.")
    ] = 0.02,
    yes: Annotated[bool, Option("--yes", "-y", help="Run its commands without asking.")] = False,
) -> None:
    """Run a receipt's stages again in a clean folder, and compare the results."""
    from quantledger.cli import terminal
    from quantledger.cli.running import running
    from quantledger.gates.audit import Audit
    from quantledger.pipeline import reproduce as again
    from quantledger.pipeline.agreement import compare
    from quantledger.pipeline.verify import sound_receipt

    recorded = Audit.of_receipt(sound_receipt(receipt).predicate)
    stages = again.recorded_stages(recorded)
    programs = [(name, program) for name, stage in stages.items() for program in stage.programs()]
    for name, program in programs:
        terminal.say(f"{name} runs: {program}", err=True)
    question = "These would run with all of your rights. Run them?"
    if programs and not yes and not (sys.stdin.isatty() and typer.confirm(question, err=True)):
        raise Refused("Nothing was run. If you trust these commands, give --yes.")
    with again.clean_folder(into) as clean:
        plan = again.stage_again(recorded, stages, artifacts, clean)
        with running(plan, replace(options, workspace=None)) as run:
            results = compare(recorded, run.go().audit(), tolerance)
    reproduced = all(each.result != "different" for each in results)
    if options.as_json:
        terminal.emit({"reproduced": reproduced, "tolerance": tolerance, "stages": results})
    else:
        for each in results:
            outcome = "failed" if each.result == "different" else "passed"
            terminal.mark(
                outcome, f"{each.stage}: {each.result}" + (each.detail and f" ({each.detail})")
            )
        changes = {name: change for each in results for name, change in each.environment.items()}
        for name, change in changes.items():
            terminal.say(f"  {name} was {change['recorded']}, and is now {change['now']}")
    raise typer.Exit(0 if reproduced else 1)
