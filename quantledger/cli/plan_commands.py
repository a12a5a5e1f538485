"""demo, init, run, status and gate."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.options import (
    DEFAULT_PLAN,
    AsJson,
    Junit,
    PlanPath,
    RunOptions,
    WorkspacePath,
    runs_stages,
)

app = typer.Typer()


@app.command()
@runs_stages
def demo(
    options: RunOptions,
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path("quantledger-demo"),
) -> None:
    """Run the whole audit on a small real model.

    It writes an ordinary plan, DIR/audit.toml, which you can edit and run again.
    """
    from quantledger.pipeline.starter import write_demo_plan

    write_demo_plan(folder / DEFAULT_PLAN)
    run(plan=folder / DEFAULT_PLAN, **vars(options))


@app.command()
def init(
    model: Annotated[str, Argument(help="A hub id, a safetensors folder or an unquantized GGUF.")],
    output: Annotated[Path, Option("--output", "-o")] = DEFAULT_PLAN,
    as_json: AsJson = False,
) -> None:
    """Write a commented starter plan."""
    from quantledger.cli import terminal
    from quantledger.pipeline.starter import write_starter_plan

    write_starter_plan(output, model)
    if as_json:
        terminal.emit({"plan": output})
    else:
        terminal.say(f"Wrote {output}. Edit it if you like, then: quantledger run {output}")


@app.command()
@runs_stages
def run(
    options: RunOptions,
    plan: PlanPath = DEFAULT_PLAN,
) -> None:
    """Run what is stale, judge the gates, and write the receipt and the report."""
    from quantledger.cli import terminal
    from quantledger.cli.running import failure, running
    from quantledger.pipeline.audits import run_audit
    from quantledger.pipeline.resolve import load_plan
    from quantledger.reports.results import divergences
    from quantledger.schemas.gates import all_accepted

    with running(load_plan(plan), options) as going:
        done = run_audit(going, plan.stem)
    error = failure(going)
    if options.as_json:
        labels = {name: entry.label for name, entry in done.audit.entries.items()}
        terminal.emit(
            {
                "passed": error is None and all_accepted(done.verdicts),
                "error": error and str(error),
                "stages": [
                    {"name": name, "action": going.actions[name], "record": labels.get(name)}
                    for name in done.audit.steps
                ],
                "divergence": dict(divergences(done.audit)),
                "gates": done.verdicts,
                "receipt": terminal.near(done.receipt),
                "report": terminal.near(done.report),
            }
        )
    elif error is None:
        terminal.say(err=True)
        terminal.figures(done.audit)
        terminal.verdicts(done.verdicts)
        terminal.say()
        terminal.say(f"Receipt  {terminal.near(done.receipt)}")
        terminal.say(f"Report   {terminal.near(done.report)}")
    if error is not None:
        terminal.complain(str(error))
        raise typer.Exit(error.exit_status)
    terminal.exit_by(done.verdicts)


@app.command()
def status(
    plan: PlanPath = DEFAULT_PLAN, workspace: WorkspacePath = None, as_json: AsJson = False
) -> None:
    """Show which stages are stale, and why. Runs nothing; exits 1 if any is."""
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.resolve import load_plan
    from quantledger.pipeline.workspace import Workspace

    loaded = load_plan(plan)
    with Workspace.open(workspace, loaded.root) as opened:
        standings = audits.status(loaded, opened)
    fresh = not any(standing.causes for standing in standings.values())
    if as_json:
        stages = [
            {
                "name": name,
                "fresh": not standing.causes,
                "record": standing.entry and standing.entry.label,
                "causes": standing.causes,
            }
            for name, standing in standings.items()
        ]
        terminal.emit({"fresh": fresh, "stages": stages})
    else:
        for name, standing in standings.items():
            terminal.causes(standing.causes)
            if not standing.causes:
                terminal.mark("passed", f"{name} is fresh")
        if not fresh:
            terminal.say("  Run `quantledger run` to bring these up to date.")
    raise typer.Exit(0 if fresh else 1)


@app.command()
def gate(
    plan: PlanPath = DEFAULT_PLAN,
    workspace: WorkspacePath = None,
    junit: Junit = None,
    as_json: AsJson = False,
) -> None:
    """Judge the recorded evidence against today's files. Runs nothing."""
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.resolve import load_plan
    from quantledger.pipeline.workspace import Workspace
    from quantledger.schemas.gates import Check, all_accepted

    loaded = load_plan(plan)
    with Workspace.open(workspace, loaded.root) as opened:
        verdicts = audits.gate(loaded, opened).verdicts
    terminal.tell_ci({str(plan): [Check.of(verdict) for verdict in verdicts]}, junit)
    if as_json:
        terminal.emit({"passed": all_accepted(verdicts), "gates": verdicts})
    else:
        terminal.verdicts(verdicts)
    terminal.exit_by(verdicts)
