"""demo, init, run, status, gate and freeze."""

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
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would run, why, and its likely cost.")
    ] = False,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", min=1, help="Run this many stages at once.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run them on a Dask cluster.")
    ] = None,
) -> None:
    """Run what is stale, judge the gates, and write the receipt and the report."""
    from quantledger.cli import terminal
    from quantledger.cli.running import running
    from quantledger.pipeline.audits import run_audit
    from quantledger.pipeline.loading import load_plan
    from quantledger.reports.results import divergences
    from quantledger.schemas.gates import all_accepted

    if dry_run:
        from quantledger.cli.forecast import show_forecast

        show_forecast(load_plan(plan), options)
        return
    with running(load_plan(plan), options) as going:
        going.jobs, going.cluster = jobs, cluster
        done = run_audit(going, plan.stem)
    error = going.failure()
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
    from quantledger.pipeline.loading import load_plan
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
    from quantledger.pipeline.loading import load_plan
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


@app.command()
def freeze(
    plan: PlanPath = DEFAULT_PLAN,
    reason: Annotated[
        str | None, Option(metavar="TEXT", help="Why a frozen plan is amended.")
    ] = None,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Pin the plan, its inputs and the engine in a lock file, before any result exists."""
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.loading import load_plan, lock_path
    from quantledger.pipeline.workspace import Workspace

    loaded = load_plan(plan)
    with Workspace.open(workspace, loaded.root, create=True) as opened:
        lock, new = audits.freeze_plan(loaded, opened, reason)
    if as_json:
        terminal.emit({"lock": lock_path(plan), "changed": new} | dict(lock))
        return
    terminal.say(f"Wrote {lock_path(plan)}." if new else f"{lock_path(plan)} is up to date.")
    if new:
        for change in lock.history[-1].changes:
            terminal.say(f"  {change}")
        if lock.commit:
            terminal.say(f"Commit {lock.commit[:12]} holds {', '.join(lock.committed)}.")
        if lock.history[-1].after_results:
            terminal.mark("overridden", "Results already exist, and the receipt will say so.")
