"""keygen, receipt, sign, verify and reproduce."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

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
from quantledger.errors import BadInput, Refused

if TYPE_CHECKING:
    from quantledger.pipeline.receipts import SigningKey

app = typer.Typer()

_FROM_ENVIRONMENT = "By default, the key in QUANTLEDGER_SIGNING_KEY, if that is set."


def _signing_key(path: Path | None) -> "SigningKey | None":
    from quantledger.pipeline.children import SIGNING_KEY_VARIABLE
    from quantledger.pipeline.receipts import SigningKey

    if path is not None:
        if "PRIVATE KEY" in str(path):
            raise BadInput(f"Give the key's file, or put the key itself in {SIGNING_KEY_VARIABLE}.")
        return SigningKey(path.read_bytes(), str(path))
    # An empty one is refused later: CI sets a missing secret so, and would publish unsigned.
    pem = os.environ.get(SIGNING_KEY_VARIABLE)
    return None if pem is None else SigningKey(os.fsencode(pem), SIGNING_KEY_VARIABLE)


@app.command()
def keygen(name: str, as_json: AsJson = False) -> None:
    """Write a signing key, NAME.key, and its public half, NAME.pub."""
    from quantledger.cli import terminal
    from quantledger.ledger.signing import generate_keys

    private, public = Path(f"{name}.key"), Path(f"{name}.pub")
    key_id = generate_keys(private, public)
    if as_json:
        terminal.emit({"private": private, "public": public, "keyid": key_id})
    else:
        terminal.say(f"Wrote {private}, to keep secret, and {public}, to publish.")


@app.command()
def receipt(
    output: Output,
    plan: PlanPath = DEFAULT_PLAN,
    sign: Annotated[Path | None, Option(metavar="NAME.key", help=_FROM_ENVIRONMENT)] = None,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Judge the gates and write a receipt. Runs nothing; exits 1 if a gate fails."""
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.loading import load_plan
    from quantledger.pipeline.workspace import Workspace
    from quantledger.schemas.gates import all_accepted

    loaded, key = load_plan(plan), _signing_key(sign)
    with Workspace.open(workspace, loaded.root) as opened:
        judged = audits.gate(loaded, opened)
        audits.write_receipt(judged, opened, output, key)
    if as_json:
        passed = all_accepted(judged.verdicts)
        terminal.emit(
            {"passed": passed, "receipt": output, "signed": bool(key), "gates": judged.verdicts}
        )
    else:
        terminal.verdicts(judged.verdicts)
        terminal.say(f"Wrote {output}, {'signed' if key else 'unsigned'}.")
    terminal.exit_by(judged.verdicts)


@app.command()
def sign(
    file: Path,
    key: Annotated[Path | None, Option(metavar="NAME.key", help=_FROM_ENVIRONMENT)] = None,
    as_json: AsJson = False,
) -> None:
    """Write FILE.sig, a detached signature of a model file, for `verify FILE.sig --key`."""
    from quantledger.cli import terminal
    from quantledger.pipeline.receipts import sign_file

    signing_key = _signing_key(key)
    if signing_key is None:
        raise BadInput("Give --key NAME.key. `quantledger keygen NAME` makes one.")
    signature = sign_file(file, signing_key)
    if as_json:
        terminal.emit({"signature": signature})
    else:
        terminal.say(f"Wrote {signature}.")


@app.command()
def verify(
    receipts: Annotated[list[Path], Argument(metavar="RECEIPT...")],
    key: Annotated[Path | None, Option(metavar="NAME.pub", help="Demand this signature.")] = None,
    artifacts: Annotated[
        str | None, Option(metavar="DIR|hf://REPO@REV", help="Check the files there.")
    ] = None,
    plan: Annotated[Path | None, Option(help="Demand this plan's gates and stages.")] = None,
    junit: Junit = None,
    as_json: AsJson = False,
) -> None:
    """Check receipts. It needs no ledger and no engine, and executes nothing."""
    from quantledger.cli import terminal
    from quantledger.pipeline import verify as verifier

    protocol = None
    if plan is not None:
        from quantledger.pipeline.loading import load_plan

        protocol = load_plan(plan).protocol
    demands = verifier.Demands(key, artifacts, protocol)
    found = {str(path): verifier.verify(path, demands) for path in receipts}
    terminal.tell_ci({path: each.checks + each.gates for path, each in found.items()}, junit)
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


@app.command()
@runs_stages
def reproduce(
    options: RunOptions,
    receipt: Path,
    artifacts: Annotated[Path, Option(metavar="DIR", help="Where its inputs are.")] = Path(),
    into: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder to work in, and to keep.")
    ] = None,
    tolerance: Annotated[
        float, Option(min=0, help="The share by which a figure may differ.")
    ] = 0.02,
    yes: Annotated[bool, Option("--yes", "-y", help="Run its commands without asking.")] = False,
) -> None:
    """Run a receipt's stages again in a clean folder, and compare the results."""
    from quantledger.cli import terminal
    from quantledger.cli.running import running
    from quantledger.gates.audit import Audit
    from quantledger.pipeline import reproduce as again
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
            results = again.compare(recorded, run.go().audit(), tolerance)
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
