"""demo, init, run, status, gate and freeze."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from quantledger.cli.help import examples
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


@app.command(epilog=examples("demo"))
@runs_stages
def demo(
    options: RunOptions,
    folder: Annotated[Path, Argument(metavar="[DIR]", help="The folder to work in.")] = Path(
        "quantledger-demo"
    ),
) -> None:
    """Run the whole audit on a small real model.

    It downloads SmolLM2-135M, and writes an ordinary plan, DIR/audit.toml, which you can edit and
    run again.
    """
    from quantledger.pipeline.starter import write_demo_plan

    write_demo_plan(folder / DEFAULT_PLAN)
    run(plan=folder / DEFAULT_PLAN, **vars(options))


@app.command(
    epilog=examples(
        "init f16.gguf -o local.toml", "init HuggingFaceTB/SmolLM2-135M-Instruct -o hub.toml"
    )
)
def init(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A hub id, a safetensors folder or an unquantized GGUF."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="PLAN", help="The plan to write.")
    ] = DEFAULT_PLAN,
    as_json: AsJson = False,
) -> None:
    """Write a commented starter plan."""
    from quantledger.cli import terminal
    from quantledger.pipeline.starter import write_starter_plan

    write_starter_plan(output, model)
    if as_json:
        terminal.emit({"plan": output})
    else:
        terminal.say(f"Wrote {output}. Edit it if you like, then: {terminal.how_to_run(output)}")


@app.command(
    epilog=examples("run", "run local.toml --dry-run", "run --max-memory 8GiB --timeout 3600")
)
@runs_stages
def run(
    options: RunOptions,
    plan: PlanPath = DEFAULT_PLAN,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would run, why, and its likely cost.")
    ] = False,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", min=1, metavar="N", help="Run this many stages at once.")
    ] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run them on a Dask cluster.")
    ] = None,
) -> None:
    """Run what is stale, judge the gates, and write the receipt and report."""
    from quantledger.cli.forecast import show_forecast
    from quantledger.cli.running import running, show_run
    from quantledger.pipeline.audits import run_audit
    from quantledger.pipeline.loading import load_plan

    if dry_run:
        show_forecast(load_plan(plan), options)
        return
    with running(load_plan(plan), options) as going:
        going.jobs, going.cluster = jobs, cluster
        done = run_audit(going, plan.stem)
    show_run(going, done, plan, options.as_json)


@app.command(epilog=examples("status"))
def status(
    plan: PlanPath = DEFAULT_PLAN, workspace: WorkspacePath = None, as_json: AsJson = False
) -> None:
    """Show which stages are stale, and why.

    It runs nothing, and exits 1 if any is.
    """
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.opening import open_plan

    with open_plan(plan, workspace) as (loaded, opened):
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
            terminal.advise_run(plan)
    raise typer.Exit(0 if fresh else 1)


@app.command(epilog=examples("gate --junit gates.xml"))
def gate(
    plan: PlanPath = DEFAULT_PLAN,
    workspace: WorkspacePath = None,
    junit: Junit = None,
    as_json: AsJson = False,
) -> None:
    """Judge the recorded evidence against today's files.

    It runs nothing, and exits 1 if a gate fails.
    """
    from quantledger.cli import terminal
    from quantledger.cli.ci import tell_ci
    from quantledger.pipeline import audits
    from quantledger.pipeline.opening import open_plan
    from quantledger.schemas.gates import Check, all_accepted

    with open_plan(plan, workspace) as (loaded, opened):
        verdicts = audits.gate(loaded, opened).verdicts
    tell_ci({str(plan): [Check.of(verdict) for verdict in verdicts]}, junit)
    if as_json:
        terminal.emit({"passed": all_accepted(verdicts), "gates": verdicts})
    else:
        terminal.verdicts(verdicts, plan)
    terminal.exit_by(verdicts)


@app.command(epilog=examples("freeze"))
def freeze(
    plan: PlanPath = DEFAULT_PLAN,
    reason: Annotated[
        str | None, Option(metavar="TEXT", help="Why a frozen plan is amended.")
    ] = None,
    workspace: WorkspacePath = None,
    as_json: AsJson = False,
) -> None:
    """Pin the plan, its inputs and the engine before any result exists.

    It writes a lock file beside the plan. From then on, `run` refuses any drift from it.
    """
    from quantledger.cli import terminal
    from quantledger.pipeline import audits
    from quantledger.pipeline.loading import lock_path
    from quantledger.pipeline.opening import open_plan

    with open_plan(plan, workspace, create=True) as (loaded, opened):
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
